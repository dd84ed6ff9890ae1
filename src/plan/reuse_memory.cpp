// Element-wise ops write over an argument that nothing else refers to.

#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph reuse_memory(const Graph& graph, const PlanRequest& /*request*/) {
  Graph result = graph;
  for (Node& node : result.nodes) {
    if (node.is_any({"relu", "gelu", "silu", "elu", "leaky_relu", "hardtanh", "hardswish", "tanh",
                     "sigmoid", "add", "sub", "mul"}) &&
        graph.type(node).rows && graph.type(node.args[0]) == graph.type(node)) {
      node.in_place = in_place_variant(*node.op);
    }
  }
  return result;
}

}  // namespace dropcast
