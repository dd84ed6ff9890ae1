#pragma once

#include "model/graph.h"

namespace dropcast {

/// A graph in two parts. The outputs of `shared` are the inputs of `sampled`, the boundary values,
/// with their rows along axis 0. A "dropcast::repeat" node gives each the tile's samples.
/// The outputs of `sampled` have the tile's batch along axis 0.
struct SplitGraph {
  Graph shared;
  Graph sampled;
};

/// Shares a lifted graph by its data flow: a node is in the shared part unless a draw feeds it.
SplitGraph split(const Graph& graph);

}  // namespace dropcast
