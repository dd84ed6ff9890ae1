#pragma once

#include "plan/split.h"

namespace dropcast {

/// What the rewrites decide by.
struct Tuning {
  const Facts& facts;
  at::Device device;
  int64_t n_samples;

  /// Whether the value is one that our CPU kernels take.
  bool is_cpu_float(ValueId value) const {
    return device.is_cpu() && facts[value].is_tensor && facts[value].dtype == at::kFloat;
  }
};

// Each rewrite keeps the masks, and the results to float rounding.
Graph fold_batch_norms(const Graph& graph, const Tuning& tuning);
Graph fuse_repeats(const Graph& graph, const Tuning& tuning);
Graph use_cpu_kernels(const Graph& graph, const Tuning& tuning);
Graph reuse_memory(const Graph& graph, const Tuning& tuning);

/// Applies them all, in their order.
SplitGraph rewrite_for_speed(SplitGraph parts, const Tuning& tuning);

}  // namespace dropcast
