// Linear layers, convolutions and max-pooling on prepared weights and channels-last images.

#include "kernels/dense.h"
#include "plan/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

Layer prepare_pool(const Node& node, bool has_relu, const Tuning& tuning) {
  const Shape& shape = tuning.facts[node.output()].shape;
  const auto window = as_pair(node.arg("kernel_size").integers());
  const auto padding = as_pair(node.arg("padding").integers());
  if (!tuning.is_cpu_float(node.output()) || shape.size() != 4 || shape[1] < 4 || !window ||
      !padding || as_pair(node.arg("dilation").integers()) != Pair{1, 1} ||
      node.arg("ceil_mode").number() != 0) {
    return {};
  }
  const Pair stride = as_pair(node.arg("stride").integers()).value_or(*window);
  return std::bind_front(max_pool_channels_last,
                         Pool{0, {}, {}, *window, stride, *padding, has_relu});
}

bool joins_channels(const Node& node, const Tuning& tuning) {
  const auto is_image = [&](ValueId value) {
    return tuning.is_cpu_float(value) && tuning.facts[value].shape.size() == 4;
  };
  return node.is("cat") && node.arg("dim").number() == 1 && tuning.may_change_strides &&
         std::ranges::all_of(node.inputs(), is_image);
}

/// ATen's gives channels-first as soon as one part is a repeated view.
c10::IValue join_channels_last(const Stack& args, const Tile& /*tile*/) {
  const Tensors parts = collect(args[0].toTensorVector(),
                                [](const at::Tensor& part) { return part.permute({0, 2, 3, 1}); });
  return at::cat(parts, 3).permute({0, 3, 1, 2});
}

Layer prepare_layer(const Graph& graph, const Node& node, bool has_relu, const Tuning& tuning) {
  if (node.is("linear")) {
    const auto weights = constant_weights(graph, node, tuning);
    return weights ? prepare_linear(weights->first, weights->second, has_relu) : Layer();
  }
  if (!tuning.may_change_strides) return {};
  if (node.is("max_pool2d")) return prepare_pool(node, has_relu, tuning);
  auto convolution = as_convolution(graph, node, tuning);
  if (!convolution) return {};
  convolution->has_relu = has_relu;
  const Shape& shape = tuning.facts[node.output()].shape;
  // A single pass is there to be compared with PyTorch's, so it keeps the direct method.
  if (Layer layer =
          tuning.n_samples > 1 ? prepare_winograd(*convolution, {shape[2], shape[3]}) : Layer())
    return layer;
  return prepare_convolution(*convolution, tuning.facts[node.args[0].value].shape);
}

}  // namespace

Graph use_cpu_kernels(const Graph& graph, const Tuning& tuning) {
  return rewrite_with_relu(graph, [&](const Node& node, bool has_relu, Graph& result) {
    if (!has_relu && joins_channels(node, tuning))
      return replace(result, node, value_op("cpu_cat", join_channels_last), {node.args[0]});
    const Layer layer = prepare_layer(graph, node, has_relu, tuning);
    if (!layer) return false;
    const auto call = [layer](const Stack& args, const Tile& /*tile*/) {
      return layer(args[0].toTensor());
    };
    return replace(result, node, value_op("cpu_" + node.op->name + (has_relu ? "_relu" : ""), call),
                   {node.args[0]});
  });
}

}  // namespace dropcast
