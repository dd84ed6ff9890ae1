#pragma once

#include <functional>

#include "plan/plan.h"
#include "sampler/moments.h"
#include "sampler/tiling.h"

namespace dropcast {

/// What the samples of a tile add to the statistics.
struct Features {
  at::Tensor values;       ///< [rows, samples, features]
  at::Tensor log_density;  ///< float64 [rows, samples], or undefined.
};

/// Takes the model's outputs, each [rows, samples, ...], and the rows' labels if there are any.
using FeatureMap = std::function<Features(const Tensors&, const at::Tensor&)>;

/// Rows that have been through the shared part, on the device.
struct SharedRows {
  Tensors boundary;
  at::Tensor ids;
  at::Tensor labels;

  int64_t size() const { return ids.size(0); }
  SharedRows take(Range rows) const {
    return {take_rows(boundary, rows), take_rows(ids, rows), take_rows(labels, rows)};
  }
};

/// Runs a plan on one device, on the threads that ATen is set to use.
class Sampler {
 public:
  /// `plan` must outlive the sampler.
  Sampler(const Plan& plan, FeatureMap features, Tiling tiling, at::Device device, uint64_t seed);

  /// The boundary values of these rows.
  Tensors run_shared(const Tensors& inputs) const;

  /// The statistics of `samples`. If `kept` is given, which is [rows, samples, n], it gets the
  /// first n features of each sample.
  Moments run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept = {}) const;

  /// The statistics of one pass with dropout off.
  Moments run_plain(const SharedRows& rows) const;

 private:
  Moments run(const SharedRows& rows, Range samples, bool is_plain, const at::Tensor& kept) const;
  Features run_tile(const SharedRows& rows, Range samples, bool is_plain) const;
  int64_t n_workers() const;
  void run_all(int64_t n_jobs, const std::function<void(int64_t)>& job) const;

  const Plan& plan_;
  FeatureMap features_;
  Tiling tiling_;
  at::Device device_;
  uint64_t seed_;
};

}  // namespace dropcast
