#pragma once

#include <functional>

#include "plan/plan.h"
#include "sampler/moments.h"
#include "sampler/tiling.h"
#include "sampler/trimming.h"

namespace dropcast {

/// What the samples of a tile add to the statistics.
struct Features {
  at::Tensor values;       ///< [rows, samples, features]
  at::Tensor log_density;  ///< float64 [rows, samples], or undefined.
  at::Tensor saved;        ///< What is saved of each sample, if that is not the first of `values`.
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
  SharedRows pick(const at::Tensor& positions) const {
    return {pick_rows(boundary, positions), pick_rows(ids, positions),
            pick_rows(labels, positions)};
  }
};

struct SamplerOptions {
  at::Device device = at::kCPU;
  uint64_t seed = 0;
  uint32_t stratum = 0;  ///< As in `Tile`.
  Tiling tiling;
  /// With it, each tile runs the shared part too, at the length of its longest row.
  std::optional<Trimming> trimming;
};

/// Runs a plan on one device, on the threads that ATen is set to use.
class Sampler {
 public:
  /// `plan` must outlive the sampler.
  Sampler(const Plan& plan, FeatureMap features, SamplerOptions options);

  /// The boundary values of these rows. With trimming, the rows themselves.
  Tensors run_shared(const Tensors& inputs) const;

  /// The statistics of `samples`. If `kept` is given, which is [rows, samples, n], it gets
  /// what is saved of each sample.
  Moments run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept = {}) const;

  /// The statistics of one pass with dropout off.
  Moments run_plain(const SharedRows& rows) const;

 private:
  Moments run(const SharedRows& rows, Range samples, bool is_plain, const at::Tensor& kept) const;
  Moments run_by_length(const SharedRows& rows, Range samples, bool is_plain,
                        const at::Tensor& kept) const;
  Tensors share_piece(const Tensors& inputs) const;
  Features run_tile(const SharedRows& rows, Range samples, bool is_plain) const;
  int64_t n_workers() const;
  void run_all(int64_t n_jobs, const std::function<void(int64_t)>& job) const;

  const Plan& plan_;
  FeatureMap features_;
  SamplerOptions options_;
};

}  // namespace dropcast
