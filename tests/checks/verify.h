#pragma once

#include <string_view>

#include "model/graph.h"

namespace dropcast {

/// Throws unless each value is defined once and before its uses, and has its type when the graph
/// runs, for two numbers of rows and, if it trims, two lengths.
void verify(std::string_view pass, const Graph& graph);

}  // namespace dropcast
