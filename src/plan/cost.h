#pragma once

#include "model/graph.h"

namespace dropcast {

/// An estimate of what one part of a plan takes, for one row and one sample.
struct Cost {
  double flops = 0;
  int64_t peak_bytes = 1;    ///< Of the values that are alive at once.
  int64_t weight_bytes = 0;  ///< Read once per tile, whatever its size.
  int64_t output_bytes = 0;
};

/// For a lifted graph.
Cost estimate_cost(const Graph& graph);

/// For one of the `n_rows` of a canonical graph: of the nodes that no draw feeds, and of the
/// others.
std::pair<double, double> count_flops(const Graph& graph, int64_t n_rows);

}  // namespace dropcast
