#pragma once

#include "model/graph.h"

namespace dropcast {

/// Replaces the ops that change a tensor's shape in place, such as `unsqueeze_`, with their views,
/// and `view` with `reshape`, which takes any memory format.
Graph normalise_views(const Graph& graph);

/// An equal graph in which no node writes to a value, so that its edges are all of its data flow.
/// It runs the graph once on `inputs`, to see which values share memory. A write to a weight is
/// refused.
Graph remove_mutation(const Graph& graph, const Tensors& inputs, const Tile& tile);

}  // namespace dropcast
