#pragma once

#include "sampler/moments.h"

namespace dropcast {

/// With fewer stratified blocks than this, their spread says too little about the error.
constexpr int64_t kLeastBlocks = 4;

/// What all the samples say about some rows. The tensors are float64 [rows, features] unless noted.
struct Estimate {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor error;        ///< The Monte Carlo standard error of `mean`.
  at::Tensor n_samples;    ///< [rows]
  at::Tensor log_density;  ///< [rows]: the log of the mean density, or undefined.

  /// `blocks` has the means of the whole blocks of `block_size` stratified samples, if any.
  static Estimate of(const Moments& samples, const Moments& blocks = {}, int64_t block_size = 0);
};

}  // namespace dropcast
