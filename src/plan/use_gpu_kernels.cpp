// Convolutions and pooling on channels-last images. What they leave to do element by
// element, such as a bias, becomes nodes of its own for the chains.

#include "kernels/gpu_layers.h"
#include "model/edit.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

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

bool is_image_layer(const Graph& graph, const Node& node) {
  const Type& type = graph.type(node);
  return !node.autocast && is_gpu_dtype(type.dtype) && type.numel() > 0 && type.rank() >= 3 &&
         type.rank() <= 5 && (!type.rows || type.rows->axis == 0);
}

Graph use_gpu_kernels(const Graph& graph, const PlanRequest& request) {
  if (!request.kernels.has(Kernel::kChains)) return graph;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!is_image_layer(graph, node)) return false;
    if (node.is("convolution")) return lower_gpu_convolution(result, node);
    return node.is_any({"max_pool1d", "max_pool2d", "max_pool3d"}) && lower_gpu_pool(result, node);
  });
}

}  // namespace dropcast
