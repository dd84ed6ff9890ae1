#pragma once

#include <optional>

#include "model/graph.h"

namespace dropcast {

/// How to run padded sequences at about their own length. The length is along axis 1.
struct Trimming {
  int64_t full_length = 0;
  int64_t least_length = 1;
  /// The input, [rows, length], that shows the padding: a run of `padding` at the end of a row.
  size_t marker = 0;
  double padding = 0;
  bool needs_ones = false;      ///< The last place before the padding must hold 1, as in a mask.
  std::vector<size_t> inputs;   ///< Those that have the length axis.
  std::vector<size_t> outputs;  ///< Those that have the length axis.

  /// int64 [rows] on the host: the length to which each row may be cut.
  at::Tensor lengths(const Tensors& rows) const;
  Tensors trim(Tensors rows, int64_t length) const;
  /// Fills the outputs with zeros up to the full length.
  Tensors restore(Tensors trimmed) const;
};

struct TrimmedGraph {
  Graph graph;  ///< It takes the length from its tile, which may be the full one.
  Trimming trimming;
};

/// For a lifted graph in which every op along the length is shown to ignore the padding: attention
/// or a softmax whose mask hides it, a sum or a maximum under that mask, or an op that looks only
/// backwards. Outputs that have the length rule it out, unless the task `ignores_padding`.
std::optional<TrimmedGraph> trim_padding(const Graph& graph, bool ignores_padding);

}  // namespace dropcast
