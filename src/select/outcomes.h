#pragma once

#include "support/tensors.h"

namespace dropcast {

/// What may be seen of some labels, and what each outcome would say about which sample is the true
/// model.
struct Outcomes {
  at::Tensor weights;     ///< float32 [outcomes], which sum to 1.
  at::Tensor posteriors;  ///< float32 [samples, outcomes], each column of which sums to 1.

  /// From `likelihoods`, [outcomes, samples], whose means are in proportion to the weights unless
  /// those are given.
  static Outcomes of(const at::Tensor& likelihoods, at::Tensor weights = {});
  /// Nothing is seen.
  static Outcomes none(int64_t n_samples) { return of(at::ones({1, n_samples})); }

  int64_t size() const { return weights.size(0); }
  Outcomes to(at::Device device) const { return {weights.to(device), posteriors.to(device)}; }
  /// Those that are alike, merged into about `n_most`. What is left to learn can then only be more.
  Outcomes coarser(int64_t n_most) const;
};

/// With 0 for probabilities whose products would be denormal, which is slow.
inline at::Tensor without_tiny(const at::Tensor& probabilities) {
  return at::threshold(probabilities, 1e-15, 0);
}

/// float64 [rows]: the entropy of each row's label once the outcome is known, in the mean. `rows`
/// is float32 [rows, classes, samples]. On the CPU, a row's result does not depend on the other
/// rows.
at::Tensor entropy_given(const at::Tensor& rows, const Outcomes& outcomes);
/// The same once the sample is known, for samples with those weights.
at::Tensor own_entropy(const at::Tensor& rows, const at::Tensor& weights);

}  // namespace dropcast
