#pragma once

#include <functional>
#include <string_view>

#include "model/graph.h"

namespace dropcast {

/// Sees the graph after each pass that leaves it typed. The tests set it before any planning, to
/// verify the types and to plant faults.
inline std::function<void(std::string_view pass, Graph&)> pass_observer;

inline Graph observed(std::string_view pass, Graph graph) {
  if (pass_observer) pass_observer(pass, graph);
  return graph;
}

}  // namespace dropcast
