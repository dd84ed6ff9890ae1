#include "tasks/label_scale.h"

#include "support/errors.h"

namespace dropcast {

// It is plain where the predictions are far off centre, or follow the labels at another slope.
std::string doubt_label_scale(const SetArrays& set) {
  constexpr int64_t kLeastRows = 10;
  constexpr int64_t kMostTargets = 32;
  const Source& labels = set["labels"];
  const int64_t n_values = c10::multiply_integers(labels.row_shape());
  const int64_t n_targets = n_values <= kMostTargets ? n_values : 1;
  if (labels.n_rows() < kLeastRows) return {};
  Moments moments;
  for_each_chunk(labels, [&](Range rows) {
    const auto by_target = [&](const at::Tensor& x) {
      return x.to(at::kDouble).view({-1, n_targets}).t();
    };
    const at::Tensor y = by_target(labels.read(rows));
    const at::Tensor x = by_target(set.read("mean", rows));
    moments.merge(Moments::of(at::stack({y, x, x + y}, 2)));
  });
  for (int64_t target = 0; target < n_targets; ++target) {
    const auto mean = [&](int i) { return moments.mean()[target][i].item<double>(); };
    const auto variance = [&](int i) { return moments.variance()[target][i].item<double>(); };
    const double covariance = (variance(2) - variance(0) - variance(1)) / 2;
    const double slope = covariance / variance(1);
    const bool is_off_centre =
        std::abs(mean(0) - mean(1)) > 1.5 * std::sqrt(std::max(variance(0), variance(1)));
    const bool follows = covariance > 0.5 * std::sqrt(variance(0) * variance(1));
    if (!is_off_centre && !(follows && (slope > 3 || slope < 1 / 3.0))) continue;
    return fmt::format(
        "the {}labels{} have the mean {:.4g} and the deviation {:.4g}, and the predictions {:.4g} "
        "and {:.4g}, so they seem to be on another scale. If the model was trained on normalised "
        "targets, give --target-scale MEAN:DEVIATION, and the labels in real units",
        set.prefix.empty() ? "" : "calibration ",
        n_targets > 1 ? fmt::format(" of target {}", target) : "", mean(0), std::sqrt(variance(0)),
        mean(1), std::sqrt(variance(1)));
  }
  return {};
}

}  // namespace dropcast
