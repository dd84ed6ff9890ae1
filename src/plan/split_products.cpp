// Float32 on tensor cores. With each operand as a high and a low part, a product is the sum of
// high x high, high x low and low x high, which is one product three times as deep.
//
// A linear layer's parts are bfloat16, which leaves an error of about 5e-6. ATen has no convolution
// from 16 bits to float32, so a convolution's parts are numbers that TF32 holds exactly.

#include "kernels/chain.h"
#include "kernels/gpu_layers.h"
#include "model/edit.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// In a narrower layer, writing the parts would take longer than the product saves.
bool is_worth_splitting(const at::Tensor& weight) {
  constexpr int64_t kLeastWidth = 64;
  return weight.dim() == 2 && weight.size(1) % kVector == 0 &&
         weight.numel() >= kLeastWidth * (weight.size(0) + weight.size(1));
}

}  // namespace

Graph split_products(const Graph& graph, const PlanRequest& request) {
  if (request.arithmetic != Arithmetic::kSplit || !request.kernels.has(Kernel::kSplitProducts))
    return graph;
  std::map<std::pair<ValueId, Format>, Operand> inputs;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!node.is_any({"linear", "dropcast::convolve"}) || node.autocast) return false;
    const at::Tensor weight = weight_of(graph, node.args[1]);
    const Type& given = graph.type(node.args[0]);
    if (!weight.defined() || given.dtype != at::kFloat || !fits_chain(given)) return false;
    const auto split_input = [&](Format format, int64_t axis) {
      const auto [found, is_new] = inputs.try_emplace({node.args[0].value, format});
      Type type = given.with_dtype(dtype_of(format));
      type.shape[axis] *= 3;
      if (is_new) {
        found->second =
            result.append(node, split_op(),
                          {node.args[0], number(static_cast<int64_t>(format)), number(axis)}, type);
      }
      return found->second;
    };
    if (node.is("linear")) {
      if (!is_worth_splitting(weight)) return false;
      const int64_t last = given.rank() - 1;
      return finish_with_bias(
          result, node,
          append_wide_product(result, node, split_input(Format::kSplitBFloat, last),
                              split_weight(weight, 1, Format::kSplitBFloat), last));
    }
    if (node.number_arg("groups") != 1) return false;
    const int64_t input_axis = node.number_arg("transposed") == 1 ? 0 : 1;
    Node layer = node;
    layer.args[0] = split_input(Format::kSplitTf32, 1);
    layer.args[1] = add_weight_of(
        result, node, "split", channels_last(split_weight(weight, input_axis, Format::kSplitTf32)));
    layer.arg("allows_tf32") = number(true);
    return replace(result, node, node.op, layer.args);
  });
}

}  // namespace dropcast
