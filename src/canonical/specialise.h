#pragma once

#include "model/graph.h"

namespace dropcast {

/// Gives the ops that depend on the saving process their neutral forms: `_convolution` loses its
/// choices of TF32 and of cuDNN's algorithms, `view` becomes `reshape`, which takes any memory
/// format, and ops such as `unsqueeze_` become their views. The values keep their ids.
Graph normalise(const Graph& graph);

/// A graph for one shape of its inputs.
struct SpecialGraph {
  Graph graph;
  /// The results that show the memory of their node's first argument.
  std::vector<bool> is_alias;
  /// The first node that takes a size or a number from the data. The graph then has the examples'
  /// built in, so it may be analysed and must not be run.
  std::string reads_data;
};

/// Gives each value its type, and turns sizes into constants. It runs the graph on `examples` for
/// that, whose content decides nothing unless the graph `reads_data`.
SpecialGraph specialise(const Graph& graph, const Tensors& examples);

}  // namespace dropcast
