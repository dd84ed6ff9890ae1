#pragma once

#include <string>

#include "model/graph.h"

namespace dropcast {

enum class OutputKind : uint8_t { kLogits, kProbabilities, kLogProbabilities, kUnknown };

struct OutputReading {
  OutputKind kind = OutputKind::kLogits;
  bool is_sigmoid = false;  ///< Each value is a probability of its own.
  std::string culprit;      ///< For `kUnknown`: the node that leaves it open.
};

/// What the graph's first output is, from the operations after the last layer with weights.
OutputReading read_output_kind(const Graph& graph);

}  // namespace dropcast
