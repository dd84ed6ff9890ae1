#pragma once

#include "plan/probe.h"

namespace dropcast {

/// A graph in two parts. The outputs of `shared` are the inputs of `sampled`, the boundary values,
/// with their rows along axis 0. A "dropcast::repeat" node gives each the tile's samples.
/// The outputs of `sampled` have the tile's batch along axis 0.
struct SplitGraph {
  Graph shared;
  Graph sampled;
};

/// Marks the values that a draw feeds.
std::vector<bool> find_sampled(const Graph& graph);

/// Shares by data flow: a node is in the shared part unless a draw feeds it.
SplitGraph split(const Graph& graph, const Facts& facts);

}  // namespace dropcast
