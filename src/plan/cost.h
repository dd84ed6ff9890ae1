#pragma once

#include "plan/probe.h"

namespace dropcast {

/// An estimate of what one part of a plan takes, for one row and one sample.
struct Cost {
  double flops = 0;
  int64_t peak_bytes = 1;    ///< Of the values that are alive at once.
  int64_t weight_bytes = 0;  ///< Read once per tile, whatever its size.
  int64_t output_bytes = 0;
};

/// For a graph whose values, bar those that only move rows, are in `facts`.
Cost estimate_cost(const Graph& graph, const Facts& facts);

}  // namespace dropcast
