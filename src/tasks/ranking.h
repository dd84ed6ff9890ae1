#pragma once

// Metrics that sort their rows. Rows with equal scores count as a group, so order doesn't matter.

#include <vector>

#include "tasks/task.h"

namespace dropcast {

/// A score and a yes or no for each row.
struct Ranked {
  float score;
  float flag;
};

/// Appends the scores and flags of some rows.
void append_ranked(std::vector<Ranked>& rows, const at::Tensor& scores, const at::Tensor& flags);

/// From confidences and "is wrong" flags: adaptive ECE, AURC, AUGRC and risk at 80% coverage into
/// `metrics`, and the risk-coverage curve into `curves`.
void score_selection(std::vector<Ranked> rows, int n_bins, Json& metrics, Json& curves);

/// From scores and "is out of distribution" flags: AUROC, AUPR and FPR95.
Json score_detection(std::vector<Ranked> rows);

/// The split conformal bound on `scores` at this coverage. Infinite if there are too few.
double conformal_quantile(const at::Tensor& scores, double coverage);

}  // namespace dropcast
