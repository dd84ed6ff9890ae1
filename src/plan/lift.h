#pragma once

#include "model/graph.h"

namespace dropcast {

struct LiftedGraph {
  Graph graph;
  int64_t row_multiple = 1;  ///< The batch sizes that it takes are the multiples of this.
};

/// Makes a graph without mutation that takes only `batch_size` rows take more, so that rows and
/// samples need not run a few at a time.
///
/// It runs the graph on two groups of rows, and on both at once. For each node it looks for the
/// change (none, a size that follows the batch, a repeated constant) under which the joint run
/// gives what the two gave. Where there is none, that node runs group by group.
LiftedGraph lift_batch(const Graph& graph, int64_t batch_size, const Tensors& examples,
                       at::Device device);

}  // namespace dropcast
