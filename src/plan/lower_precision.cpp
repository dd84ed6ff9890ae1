// Matrix products and convolutions in 16 bits, between values that stay in float32.

#include "canonical/views.h"
#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// TF32 is off for cuDNN as a whole, so that the audit's reference is true float32.
Graph allow_tf32(const Graph& graph) {
  return rewrite(graph, [](const Node& node, Graph& result) {
    if (!node.is("convolution")) return false;
    std::vector<Operand> args = node.args;
    // Its flags: benchmark, deterministic, cudnn_enabled and allow_tf32.
    args.insert(args.end(), {number(false), number(true), number(true), number(true)});
    return replace(result, node, aten_op("_convolution"), args);
  });
}

}  // namespace

Graph lower_precision(const Graph& graph, const PlanRequest& request) {
  if (request.allows_tf32) return allow_tf32(graph);
  if (request.product_dtype == at::kFloat) return graph;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    const Type& type = graph.type(node);
    if (!node.is_any({"linear", "matmul", "convolution"}) || type.dtype != at::kFloat) return false;
    Node low = node;
    low.for_each_operand([&](Operand& operand) {
      if (const at::Tensor weight = weight_of(graph, operand); weight.defined()) {
        operand = add_weight(result, graph.weights.at(operand.value).name,
                             weight.to(request.product_dtype));
      } else if (operand.is_value()) {
        operand = append_cast(result, node, operand, request.product_dtype);
      }
    });
    return replace(result, node, aten_op("to.dtype"),
                   {result.append(node, node.op, low.args, type.with_dtype(request.product_dtype)),
                    number(at::kFloat)});
  });
}

}  // namespace dropcast
