// Convolutions, group norms and pooling on channels-last images. What they leave to do element by
// element, such as a bias, becomes nodes of its own for the chains.

#include "kernels/gpu_layers.h"
#include "model/edit.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

bool is_gpu_layer(const Graph& graph, const Node& node) {
  const Type& type = graph.type(node);
  return !node.autocast && is_gpu_dtype(type.dtype) && type.numel() > 0 && type.rank() >= 3 &&
         type.rank() <= 5 && (!type.rows || type.rows->axis == 0);
}

bool lower_gpu_convolution(Graph& graph, const Node& node) {
  std::vector<Operand> args = convolve_args(graph, node);
  args.insert(args.end(), {node.arg("transposed"), node.arg("output_padding"), number(false)});
  Node layer = node;
  if (Operand& bias = layer.arg("bias"); !bias.is_none()) {
    Shape shape(graph.type(node).rank() - 1, 1);
    shape[0] = graph.type(node).shape[1];
    const at::Tensor constant = weight_of(graph, bias);
    bias = constant.defined()
               ? add_weight(graph, graph.weights.at(bias.value).name, constant.reshape(shape))
               : append_resized(graph, node, "reshape", bias, graph.type(bias).with_shape(shape));
  }
  return finish_with_bias(graph, layer, graph.append(node, convolve_op(), args, graph.type(node)));
}

bool lower_gpu_pool(Graph& graph, const Node& node) {
  const int64_t n_axes = graph.type(node).rank() - 2;
  const auto sizes = [&](const char* name) {
    Shape given = node.arg(name).integers().value_or(Shape{});
    if (given.size() == 1) given.resize(n_axes, given[0]);
    return given;
  };
  const Shape window = sizes("kernel_size");
  return node.is("max_pool" + std::to_string(n_axes) + "d") && !window.empty() &&
         (node.arg("stride").items.empty() || sizes("stride") == window) &&
         sizes("padding") == Shape(n_axes, 0) && sizes("dilation") == Shape(n_axes, 1) &&
         node.number_arg("ceil_mode") == 0 &&
         replace(graph, node, pool_windows_op(), {node.args[0], to_operand(window)});
}

/// The bias of a convolution before the norm goes into its scales, and is never added.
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
      layer != nullptr && links.only_user(input.value) == &norm && is_constant(layer->args[2])) {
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

std::vector<Operand> convolve_args(Graph& graph, const Node& node) {
  const at::Tensor weight = weight_of(graph, node.args[1]);
  return {node.args[0],
          weight.defined() ? add_weight_of(graph, node, "channels last", channels_last(weight))
                           : node.args[1],
          node.arg("stride"),
          node.arg("padding"),
          node.arg("dilation"),
          node.arg("groups")};
}

Graph use_gpu_kernels(const Graph& given, const PlanRequest& request) {
  if (!request.kernels.has(Kernel::kChains)) return given;
  const Links links(given);
  const Graph graph = prune(rewrite(given, [&](const Node& node, Graph& result) {
    return node.is_any({"group_norm", "instance_norm"}) && is_gpu_layer(given, node) &&
           request.kernels.has(Kernel::kGroupNorms) &&
           lower_group_norm(result, node, links, request.device);
  }));
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!is_gpu_layer(graph, node)) return false;
    if (node.is("convolution")) return lower_gpu_convolution(result, node);
    return node.is_any({"max_pool1d", "max_pool2d", "max_pool3d"}) && lower_gpu_pool(result, node);
  });
}

}  // namespace dropcast
