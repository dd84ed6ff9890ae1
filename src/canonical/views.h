#pragma once

// The many ops that only rearrange a tensor, as the few that the later passes know: reshape,
// permute, slice, expand and cat. All of this takes a graph with types and constant sizes.

#include "model/graph.h"

namespace dropcast {

/// Appends the canonical form of the node, and returns its results. Gives none for another op.
std::vector<Operand> append_rearrangement(Graph& graph, const Node& node);

/// Appends what the first argument of `view` holds once `content` is written to its result `index`.
/// Gives nothing if no canonical op says that.
std::optional<Operand> append_inverse(Graph& graph, const Node& view, size_t index,
                                      const Operand& content);

Operand append_reshape(Graph& graph, const Node& origin, const Operand& value, Shape shape);
Operand append_permute(Graph& graph, const Node& origin, const Operand& value, const Shape& order);
Operand append_cast(Graph& graph, const Node& origin, const Operand& value, at::ScalarType dtype);

}  // namespace dropcast
