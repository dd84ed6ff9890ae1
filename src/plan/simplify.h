#pragma once

#include "plan/probe.h"

namespace dropcast {

/// Settles sizes unless it `keeps_sizes`, computes what depends on weights alone, and drops copies
/// and casts that change nothing. The graph must be free of mutation. The values that remain keep
/// their ids.
Graph simplify(const Graph& graph, const Facts& facts, at::Device device, bool keeps_sizes);

}  // namespace dropcast
