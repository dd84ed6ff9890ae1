#pragma once

#include "model/frame.h"

namespace dropcast {

/// The file's own graph, which takes just `n_rows` rows, as a program for any tile. It runs one
/// sample of that many rows at a time, in the graph's own precision. `outputs` are the types of the
/// graph's, with their rows, and come out as [batch, row shape].
Program make_reference(Graph graph, int64_t n_rows, const std::vector<Type>& inputs,
                       const std::vector<Type>& outputs);

/// A reference whose layers round otherwise: their inputs and results are off by up to `size` times
/// themselves, in a fixed pattern that a negative size turns round.
Program jitter_reference(const Program& reference, double size);

}  // namespace dropcast
