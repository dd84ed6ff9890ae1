// Element-wise ops write over an argument that nothing else refers to.

#include "plan/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph reuse_memory(const Graph& graph, const Tuning& tuning) {
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!node.is_any({"relu", "gelu", "silu", "elu", "leaky_relu", "hardtanh", "hardswish", "tanh",
                      "sigmoid", "add", "sub", "mul"}) ||
        !node.op->handle) {
      return false;
    }
    const Fact& target = tuning.facts[node.args[0].value];
    const Fact& output = tuning.facts[node.output()];
    const std::string& overload = node.op->handle->schema().overload_name();
    const OpPtr in_place = find_aten_op(node.op->name + (overload.empty() ? "_" : "_." + overload));
    if (!in_place || !output.layout || target.layout != output.layout ||
        target.shape != output.shape || target.dtype != output.dtype) {
      return false;
    }
    const auto call = [pure = node.op, in_place](Stack& stack, const Tile& tile) {
      (is_only_reference(stack[0].toTensor()) ? in_place : pure)->call(stack, tile);
    };
    return replace(result, node, own_op("reusing_" + node.op->name, call), node.args);
  });
}

}  // namespace dropcast
