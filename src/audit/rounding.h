#pragma once

#include "sampler/sampler.h"

namespace dropcast {

/// What a plan's rounding does to the statistics. Each figure is the worst of any output of any
/// row, and over an output's values it is the root of the mean square.
struct Rounding {
  static constexpr double kMostMeanShift = 0.1;
  static constexpr double kMostVarianceChange = 0.02;

  int64_t n_rows = 0;
  double mean_shift = 0;       ///< In Monte Carlo standard errors, and at most 1.
  double variance_change = 0;  ///< As a share of the variance, and at most 1.
  /// The part of that which more samples don't average out: the rounding errors' own variance.
  double added_variance = 0;

  void merge(const Rounding& other);
};

/// Runs a plan beside the same one in plain float32, on the same masks. What it finds for a row
/// does not depend on the ranks. It waits for the device.
class RoundingGauge {
 public:
  /// The samples of a row from which it measures.
  static constexpr int64_t kSamples = 16;

  /// All three must outlive it. `n_samples` is the job's for a row.
  RoundingGauge(const Plan& plan, const Plan& exact, const SamplerOptions& options,
                int64_t n_samples)
      : plan_(plan), exact_(exact), options_(options), n_samples_(n_samples) {}

  /// Of one row, on the device.
  Rounding measure(const Tensors& inputs, const at::Tensor& row_id) const;

 private:
  Rounding judge(const Moments& exact, const Moments& errors) const;

  const Plan& plan_;
  const Plan& exact_;
  const SamplerOptions& options_;
  int64_t n_samples_;
};

}  // namespace dropcast
