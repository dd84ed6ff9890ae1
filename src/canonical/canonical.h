#pragma once

#include "model/graph.h"

namespace dropcast {

/// Gives each operation one form, whatever the file called it, computes what depends on weights
/// alone, and drops nodes that are idle or repeat another. The graph must have types and constant
/// sizes, and be free of mutation.
Graph canonicalise(const Graph& graph, at::Device device);

/// If the node draws nothing and reads only weights, makes its results weights and returns true.
bool fold_constant(Graph& graph, const Node& node, at::Device device);

/// The axis along which the integers count 0, 1, 2 and so on, alike at each place on the others, if
/// there is one of that size.
std::optional<int64_t> counting_axis(const at::Tensor& indices, int64_t size);

}  // namespace dropcast
