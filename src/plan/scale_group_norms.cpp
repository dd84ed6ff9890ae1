// A group or instance norm becomes a scale and an offset for each channel, which a chain applies.

#include "model/edit.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// On a GPU, the bias of a convolution before the norm goes into its scales, and is never added.
bool lower_group_norm(Graph& graph, const Node& norm, const Links& links, at::Device device) {
  const Type type = graph.type(norm);
  const int64_t n_channels = type.shape[1];
  const auto is_constant = [&](const Operand& operand) {
    return operand.is_none() || weight_of(graph, operand).defined();
  };
  const auto by_channel = [&](const Operand& operand, double absent) {
    return add_weight(graph, norm.name,
                      operand.is_none()
                          ? at::full({n_channels}, absent, at::device(device).dtype(at::kFloat))
                          : weight_of(graph, operand).to(at::kFloat).contiguous());
  };
  if (!is_constant(norm.arg("weight")) || !is_constant(norm.arg("bias")) ||
      norm.number_arg("use_input_stats") == 0 || graph.type(norm.args[0]) != type ||
      !type.lengths.empty() || type.numel() > kMostIndex) {
    return false;
  }
  Operand input = norm.args[0];
  Operand shift;
  if (const Node* layer = links.producer(input, {"convolution"});
      !device.is_cpu() && layer != nullptr && links.only_user(input.value) == &norm &&
      is_constant(layer->args[2])) {
    std::vector<Operand> args = layer->args;
    shift = std::exchange(args[2], {});
    input = graph.append(*layer, layer->op, args, type);
  }
  Type scales = type.with_dtype(at::kFloat);
  std::fill(scales.shape.begin() + 2, scales.shape.end(), 1);
  const std::vector<ValueId> outputs{graph.new_value(scales), graph.new_value(scales)};
  graph.nodes.push_back(
      norm.derive(group_scales_op(),
                  {input, by_channel(shift, 0), by_channel(norm.arg("weight"), 1),
                   by_channel(norm.arg("bias"), 0),
                   norm.is("group_norm") ? norm.arg("num_groups") : number(n_channels),
                   number(norm.arg("eps").number().value_or(0))},
                  outputs));
  const Operand scaled =
      graph.append(norm, aten_op("mul.Tensor"), {input, Operand::of(outputs[0])}, type);
  return replace(graph, norm, aten_op("add.Tensor"), {scaled, Operand::of(outputs[1])});
}

}  // namespace

Graph scale_group_norms(const Graph& graph, const PlanRequest& request) {
  const bool has_kernels =
      request.kernels.has(Kernel::kChains) && request.kernels.has(Kernel::kGroupNorms);
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    return node.is_any({"group_norm", "instance_norm"}) && is_image_layer(graph, node) &&
           (request.device.is_cpu()
                ? graph.type(node).dtype == at::kFloat && request.arithmetic == Arithmetic::kFloat
                : has_kernels) &&
           lower_group_norm(result, node, links, request.device);
  });
}

}  // namespace dropcast
