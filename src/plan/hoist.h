#pragma once

#include "model/graph.h"

namespace dropcast {

/// Takes what depends on draws and on no row, such as weights with their noise, out of a sampled
/// part. That then has them as its last inputs, and the result, which has no inputs, gives them.
Graph hoist_drawn_weights(Graph& sampled);

}  // namespace dropcast
