#pragma once

#include <string>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// Makes every norm that has stored statistics use them and leave them alone.
Graph freeze_norms(const Graph& graph);

/// The names of the norms that use stored statistics.
std::vector<std::string> list_frozen_norms(const Graph& graph);

}  // namespace dropcast
