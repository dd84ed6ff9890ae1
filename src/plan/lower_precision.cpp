// Matrix products and convolutions in 16 bits, between values that stay in float32.

#include "plan/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph lower_precision(const Graph& graph, const Tuning& tuning) {
  if (tuning.product_dtype == at::kFloat) return graph;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!node.is_any({"linear", "matmul", "mm", "bmm", "addmm", "conv1d", "conv2d", "conv3d",
                      "convolution", "_convolution", "conv_transpose1d", "conv_transpose2d",
                      "conv_transpose3d"}) ||
        tuning.facts[node.output()].dtype != at::kFloat) {
      return false;
    }
    const auto cast = [&](const Operand& value, at::ScalarType dtype) {
      return std::vector{value, number(dtype)};
    };
    Node low = node;
    low.for_each_operand([&](Operand& operand) {
      if (const at::Tensor weight = weight_of(graph, operand); weight.defined()) {
        operand = add_weight(result, graph.weights.at(operand.value).name,
                             weight.to(tuning.product_dtype));
      } else if (tuning.facts[operand.value].is_tensor) {
        operand = result.append(node, aten_op("to.dtype"), cast(operand, tuning.product_dtype));
      }
    });
    return replace(result, node, aten_op("to.dtype"),
                   cast(result.append(node, node.op, low.args), at::kFloat));
  });
}

}  // namespace dropcast
