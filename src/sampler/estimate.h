#pragma once

#include "sampler/moments.h"

namespace dropcast {

/// With fewer stratified blocks than this, their spread says too little about the error.
constexpr int64_t kLeastBlocks = 4;

/// How the samples of a row come in stratified blocks.
struct Strata {
  int64_t block_size = 0;
  /// A block drops a unit a whole number of times. This is the share of an independent mean's
  /// squared error that such rounding leaves.
  double rounding_share = 0;

  static Strata of(int64_t block_size, const std::vector<double>& rates);
};

/// What all the samples say about some rows. The tensors are float64 [rows, features] unless noted.
struct Estimate {
  at::Tensor mean;
  at::Tensor variance;
  at::Tensor error;        ///< 1.96 of these cover the Monte Carlo error of 95% of the means.
  at::Tensor n_samples;    ///< [rows]
  at::Tensor log_density;  ///< [rows]: the log of the mean density, or undefined.

  /// `blocks` has the means of the whole blocks of stratified samples, if any.
  static Estimate of(const Moments& samples, const Moments& blocks = {}, const Strata& strata = {});
  /// Of the samples of all members, each of which has the same weight. The members are no draws, so
  /// their differences are part of the variance, and not of the error.
  static Estimate pooled(const std::vector<Estimate>& members);
};

}  // namespace dropcast
