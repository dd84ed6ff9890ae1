#pragma once

#include "sampler/softmax_moments.h"
#include "support/tensors.h"

namespace dropcast {

/// Running statistics over samples, for each feature of each row.
struct Moments {
  int64_t n_samples = 0;
  /// float64 [rows, features, 2]: the mean, and the sum of squared distances from it.
  at::Tensor values;
  /// float64 [rows], or undefined: the log of the sum of densities, which would underflow as means.
  at::Tensor log_sum;

  /// Of `samples`, which is [rows, samples, features], and `log_densities`, [rows, samples].
  static Moments of(const at::Tensor& samples, const at::Tensor& log_densities = {});
  /// On a GPU: of the features that `layout` gives `logits`.
  static Moments of_softmax(const at::Tensor& logits, const ClassLayout& layout);

  at::Tensor mean() const { return values.select(-1, 0); }
  /// Divides by the count less one, and is 0 for a single sample.
  at::Tensor variance() const;
  /// Adds other samples of the same rows, by the stable update of Chan, Golub and LeVeque. An empty
  /// `*this` takes over the memory of `other`.
  void merge(const Moments& other);
};

/// The features that `Moments::of_softmax` summarises, as [rows, samples, features]. Undefined
/// unless the CPU has a kernel for these logits.
at::Tensor softmax_features(const at::Tensor& logits, const ClassLayout& layout);

}  // namespace dropcast
