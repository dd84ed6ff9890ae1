#pragma once

#include "kernels/chain_steps.h"
#include "random/mask.h"

namespace dropcast {

/// A chain on tensors, for the CPU and the GPU.
struct Chain {
  struct Step {
    StepKind kind = StepKind::kLoad;
    /// It broadcasts to the first step's. On the CPU it is float32, and on a GPU it may have 16
    /// bits.
    at::Tensor operand;
    float a = 0;
    float b = 0;
    float c = 0;
    Format format = Format::kFloat;  ///< Of a store.
    bool is_shared = false;          ///< The operand has the rows first, and no samples.
    bool is_watched = false;         ///< What it loads or stores may set the tile's `overflow`.
  };

  /// The first one loads, and at most one masks.
  std::vector<Step> steps;
  /// Where the rows are, and the site if a step masks.
  Stream stream;
  Drop drop;
  /// The axis of the lines, which the results have innermost in memory. It is the last one, or
  /// comes after the rows on axis 0. Without it, they lie as the first operand does.
  std::optional<int64_t> axis;
};

/// Gives what the steps store. One of these may take the first operand's memory, if the chain has
/// the only reference to it.
Tensors run_chain(Chain chain, const Tile& tile);

Format format_of(at::ScalarType dtype);
at::ScalarType dtype_of(Format format);

/// The weight that goes with an input in a split format: [high, low, high] along `axis`.
at::Tensor split_weight(const at::Tensor& weight, int64_t axis, Format format);

}  // namespace dropcast
