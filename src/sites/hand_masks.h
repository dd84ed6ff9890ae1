#pragma once

#include <string>

#include "model/graph.h"

namespace dropcast {

/// What kind of dropout a hand-written mask is, from its shape beside that of what it multiplies.
/// `node` is its site in a canonical graph for `n_rows`.
std::string describe_hand_mask(const Graph& graph, const Node& node, int64_t n_rows);

}  // namespace dropcast
