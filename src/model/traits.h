#pragma once

// What the passes need to know of an op, in one table.

#include "model/graph.h"

namespace dropcast {

enum class Family : uint8_t {
  kOther,
  kPointwise,  ///< Each element comes from the same place in its operands, which broadcast.
  kReshape,    ///< The same elements in the same order.
  kPermute,
  kSlice,      ///< Each result is a part of the first operand, along the axis `dim`.
  kAlongAxes,  ///< Works along the axes `dim` or `dims`, and alike at each place on the others.
  kProduct,    ///< Sums of products, as in a linear layer.
  kNorm,
  kRecurrent,
  kResample,  ///< Pooling or interpolation, over as many of the last axes as its name says.
};

Family family_of(const Node& node);

/// Whether the result shows the memory of the first operand, or may.
bool is_view(const Node& node);

/// Whether indices of that type are flags, and not positions.
inline bool is_flags(const Type& type) {
  return type.dtype == at::kBool || type.dtype == at::kByte;
}

/// The values whose content decides the shape of the node's results. The graph must have types.
std::vector<ValueId> shaping_inputs(const Graph& graph, const Node& node);

/// The values whose content, and not only whose shape, the node reads.
std::vector<ValueId> content_inputs(const Node& node);

}  // namespace dropcast
