#include "tasks/class_calibration.h"

#include <cmath>

#include "data/dataset.h"
#include "tasks/ranking.h"

namespace dropcast {
namespace {

at::Tensor safe_log(const at::Tensor& probabilities) {
  return probabilities.to(at::kDouble).clamp_min(kLeastProbability).log_();
}

/// The NLL is convex in the inverse temperature, so Newton's method in a bracket finds it.
double fit_inverse_temperature(const Classes& classes, const SetArrays& set) {
  double low = 1e-2;
  double high = 1e2;
  double inverse = 1;
  for (int step = 0; step < 60; ++step) {
    double slope = 0;
    double curvature = 0;
    classes.for_each_labelled(set["mean"], set["labels"], [&](const auto& p, const auto& labels) {
      const at::Tensor logs = safe_log(p);
      const at::Tensor weights = at::softmax(logs * inverse, 1);
      const at::Tensor expected = (weights * logs).sum(1, true);
      slope += at::sum(expected - logs.gather(1, labels.unsqueeze(1))).template item<double>();
      curvature += at::sum(weights * (logs - expected).square()).template item<double>();
    });
    if (slope == 0) break;
    (slope > 0 ? high : low) = inverse;
    double next = inverse - slope / curvature;
    if (!(next >= low && next <= high)) next = std::sqrt(low * high);
    const bool has_settled = std::abs(next - inverse) < 1e-9 * next;
    inverse = next;
    if (has_settled) break;
  }
  return inverse;
}

}  // namespace

double scale_temperature(const Classes& classes, const SetArrays& main) {
  const double inverse = fit_inverse_temperature(classes, main.with_prefix(kCalibrationPrefix));
  main.store.create("calibrated_mean", main["mean"].shape(), at::kFloat);
  for_each_chunk(main["mean"], [&](Range rows) {
    const at::Tensor p = classes.classes_last(main.read("mean", rows)).contiguous();
    for (const at::Tensor& piece :
         p.view({-1, classes.n_classes}).split(ceil_div(kValuesAtOnce, classes.n_classes)))
      piece.copy_(at::softmax(safe_log(piece) * inverse, -1));
    main.store.write("calibrated_mean", rows.begin, classes.from_classes_last(p));
  });
  return 1 / inverse;
}

Json make_conformal_sets(const Classes& classes, const SetArrays& main, double coverage) {
  const SetArrays set = main.with_prefix(kCalibrationPrefix);
  Tensors scores{at::empty({0})};
  classes.for_each_labelled(set["mean"], set["labels"], [&](const auto& p, const auto& labels) {
    scores.push_back(-p.gather(1, labels.unsqueeze(1)).flatten());
  });
  const double least = std::max(-conformal_quantile(at::cat(scores), coverage), 0.0);
  double n_members = 0;
  main.store.create("conformal_sets", main["mean"].shape(), at::kBool);
  for_each_chunk(main["mean"], [&](Range rows) {
    const at::Tensor sets = main.read("mean", rows) >= least;
    n_members += sets.sum().item<double>();
    main.store.write("conformal_sets", rows.begin, sets);
  });
  Json result = {{"level", coverage},
                 {"least_probability", least},
                 {"mean_set_size", n_members / static_cast<double>(main.n_rows())}};
  if (!main.has("labels")) return result;
  double n_covered = 0;
  double n_labelled = 0;
  classes.for_each_labelled(main["conformal_sets"], main["labels"],
                            [&](const at::Tensor& sets, const at::Tensor& labels) {
                              n_covered += sets.gather(1, labels.unsqueeze(1)).sum().item<double>();
                              n_labelled += static_cast<double>(labels.numel());
                            });
  result["coverage"] = n_covered / n_labelled;
  return result;
}

}  // namespace dropcast
