#pragma once

#include "model/frame.h"

namespace dropcast {

/// The file's own graph, which takes just `n_rows` rows, as a program for any tile. It runs one
/// sample of that many rows at a time, in the graph's own precision. `outputs` are the types of the
/// graph's, with their rows, and come out as [batch, row shape]. If a row `runs_alone`, the batch
/// is filled with it, and its sites take all of that for the one row.
Program make_reference(Graph graph, int64_t n_rows, bool runs_alone,
                       const std::vector<Type>& inputs, const std::vector<Type>& outputs);

/// A reference whose layers round otherwise: their inputs and results are off by up to `size` times
/// themselves, in one of some fixed patterns, which a negative size turns round.
Program jitter_reference(const Program& reference, double size, int pattern);

}  // namespace dropcast
