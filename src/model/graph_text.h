#pragma once

#include <string>

#include "model/graph.h"

namespace dropcast {

/// "float32[4*rows, length, 8]".
std::string to_text(const Type& type, int64_t full_length);

/// All that decides the node's results, with values by number: "linear(%0, %1, None)".
std::string call_text(const Node& node);

/// One line for each weight and each node: "%3: float32[rows, 5] = linear(%0, %1, %2)".
std::string to_text(const Graph& graph);

}  // namespace dropcast
