#pragma once

#include "sampler/moments.h"

namespace dropcast {

/// What all the samples say about some rows. The tensors are float64 [rows, features] unless noted.
struct Estimate {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor error;        ///< The Monte Carlo standard error of `mean`.
  at::Tensor n_samples;    ///< [rows]
  at::Tensor log_density;  ///< [rows]: the log of the mean density, or undefined.

  static Estimate of(const Moments& moments) {
    const auto n = static_cast<double>(moments.n_samples);
    const at::Tensor variance = moments.variance();
    return {moments.mean(), variance, (variance / n).sqrt_(),
            at::full({variance.size(0)}, n, variance.options()),
            moments.log_sum.defined() ? moments.log_sum - std::log(n) : at::Tensor()};
  }
};

}  // namespace dropcast
