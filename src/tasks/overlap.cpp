#include "tasks/overlap.h"

#include <bit>
#include <numeric>

namespace dropcast {
namespace {

/// A record has the mean Dice, the area under its curve, the curve, and each structure's Dice.
constexpr int64_t kRetentionSteps = 100;
constexpr int64_t kFirstStructure = 3 + kRetentionSteps;

/// A positive float's bits rise with it. This leaves 32 bins for each power of two.
constexpr int kBinShift = 18;
constexpr int32_t kFirstBin = std::bit_cast<int32_t>(0x1p-30F) >> kBinShift;
constexpr int32_t kLastBin = std::bit_cast<int32_t>(16.0F) >> kBinShift;

}  // namespace

Overlap::Overlap(const Pixels& pixels)
    : n_labelled_(pixels.n_structures()),
      n_pixels_(kLastBin - kFirstBin + 1),
      errors_(n_pixels_.size()) {}

void Overlap::add(const at::Tensor& prediction, const at::Tensor& entropy,
                  const at::Tensor& labels) {
  const at::Tensor truths = labels.to(at::kInt);
  const auto truth = truths.accessor<int32_t, 2>();
  const auto predicted = prediction.accessor<float, 2>();
  const auto doubt = entropy.accessor<float, 2>();
  for (int64_t map = 0; map < truth.size(0); ++map) {
    for (int64_t i = 0; i < truth.size(1); ++i) {
      const int64_t label = truth[map][i];
      if (label < 0) continue;
      const auto guess = static_cast<int64_t>(predicted[map][i]);
      const int32_t bin =
          std::clamp(std::bit_cast<int32_t>(doubt[map][i]) >> kBinShift, kFirstBin, kLastBin) -
          kFirstBin;
      ++n_pixels_[bin];
      if (label > 0) ++n_labelled_[map + label - 1];
      if (guess == label) continue;
      errors_[bin].resize(n_labelled_.size());
      if (label > 0) ++errors_[bin][map + label - 1].n_missed;
      if (guess > 0) ++errors_[bin][map + guess - 1].n_added;
    }
  }
}

at::Tensor Overlap::dice() const { return record().slice(0, kFirstStructure); }

double Overlap::mean_dice(const std::vector<Errors>& errors) const {
  double sum = 0;
  double n_present = 0;
  for (size_t i = 0; i < errors.size(); ++i) {
    if (n_labelled_[i] == 0) continue;
    sum += errors[i].dice(n_labelled_[i]);
    ++n_present;
  }
  return sum / n_present;
}

// The pixels are kept from the most certain on, and the others count as corrected.
at::Tensor Overlap::record() const {
  const double n_all = std::reduce(n_pixels_.begin(), n_pixels_.end());
  std::vector<Errors> kept(n_labelled_.size());
  std::vector<double> curve;
  double n_kept = 0;
  double dice = mean_dice(kept);
  double area = 0;
  for (size_t bin = 0; bin < n_pixels_.size(); ++bin) {
    if (n_pixels_[bin] == 0) continue;
    for (size_t i = 0; i < errors_[bin].size(); ++i) {
      kept[i].n_missed += errors_[bin][i].n_missed;
      kept[i].n_added += errors_[bin][i].n_added;
    }
    const double next = errors_[bin].empty() ? dice : mean_dice(kept);
    area += (dice + next) / 2 * n_pixels_[bin];
    const auto next_point = [&] {
      return n_all * static_cast<double>(curve.size()) / kRetentionSteps;
    };
    while (next_point() <= n_kept + n_pixels_[bin])
      curve.push_back(std::lerp(dice, next, (next_point() - n_kept) / n_pixels_[bin]));
    n_kept += n_pixels_[bin];
    dice = next;
  }
  curve.resize(kRetentionSteps + 1, dice);
  curve.insert(curve.begin(), {dice, area / n_all});
  for (size_t i = 0; i < kept.size(); ++i) curve.push_back(kept[i].dice(n_labelled_[i]));
  return at::tensor(curve);
}

void OverlapScores::add(const at::Tensor& record) {
  if (!sums_.defined()) {
    sums_ = at::zeros_like(record);
    counts_ = at::zeros_like(record);
  }
  sums_ += record.nan_to_num();
  counts_ += ~record.isnan();
}

void OverlapScores::add_to(Json& result) const {
  if (!sums_.defined() || counts_[0].item<double>() == 0) return;
  const at::Tensor means = sums_ / counts_;
  const double* mean = means.const_data_ptr<double>();
  // It is the headline of a segmentation, so it comes first.
  Json metrics = {{"foreground_dice", mean[0]}};
  metrics.update(result["metrics"]);
  metrics["dice_retention_area"] = mean[1];
  metrics["dice_by_structure"] = std::vector(mean + kFirstStructure, mean + means.numel());
  result["metrics"] = metrics;
  for (int64_t i = 0; i <= kRetentionSteps; ++i)
    result["curves"]["dice_retention"].push_back(
        {static_cast<double>(i) / kRetentionSteps, mean[2 + i]});
}

}  // namespace dropcast
