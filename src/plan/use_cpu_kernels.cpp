// Linear layers, convolutions and max-pooling on prepared weights and channels-last images.

#include "kernels/dense.h"
#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

bool lower_pool(Graph& graph, const Node& node, bool has_relu) {
  static const OpPtr op = value_op(
      "cpu_max_pool", {"input", "window", "stride", "padding", "has_relu"},
      [](const Stack& args, const Node&, const Tile&) {
        const auto pair = [&](size_t position) { return *as_pair(args[position].toIntVector()); };
        return max_pool_channels_last({0, {}, {}, pair(1), pair(2), pair(3), args[4].toBool()},
                                      args[0].toTensor());
      });
  const Type& type = graph.type(node);
  if (type.rank() != 4 || type.shape[1] < 4 ||
      as_pair(node.arg("dilation").integers()) != Pair{1, 1} || node.number_arg("ceil_mode") != 0) {
    return false;
  }
  const Operand& window = node.arg("kernel_size");
  return replace(
      graph, node, op,
      {node.args[0], window, node.arg("stride").items.empty() ? window : node.arg("stride"),
       node.arg("padding"), number(has_relu)});
}

/// ATen's gives channels-first as soon as one part is a repeated view.
bool lower_cat(Graph& graph, const Node& node) {
  static const OpPtr op =
      value_op("cpu_cat", {"tensors"}, [](const Stack& args, const Node&, const Tile&) {
        const Tensors parts = collect(args[0].toTensorVector(), [](const at::Tensor& part) {
          return part.permute({0, 2, 3, 1});
        });
        return at::cat(parts, 3).permute({0, 3, 1, 2});
      });
  return node.number_arg("dim") == 1 && graph.type(node).rank() == 4 &&
         replace(graph, node, op, {node.args[0]});
}

/// Makes `value` the node's result, after a ReLU if it has one, which a chain then takes in.
bool finish_with_relu(Graph& graph, const Node& node, const Operand& value, bool has_relu) {
  if (has_relu) return replace(graph, node, aten_op("relu"), {value});
  graph.nodes.back().outputs = node.outputs;
  return true;
}

/// Whether the layer's weights come from draws, and so can be laid out once for all rows.
bool has_drawn_weights(const Graph& graph, const Node& layer) {
  const Type& weight = graph.type(layer.arg("weight"));
  const Type& bias = graph.type(layer.arg("bias"));
  return !constant_weights(graph, layer) && weight.dtype == at::kFloat && !weight.rows &&
         weight.lengths.empty() && weight.rank() >= 2 && weight.numel() > 0 &&
         graph.type(layer).rows &&
         (layer.arg("bias").is_none() || bias == weight.with_shape({weight.shape[0]}));
}

Operand bias_or_zeros(Graph& graph, const Node& layer) {
  if (!layer.arg("bias").is_none()) return layer.arg("bias");
  return add_weight(graph, layer.name + ", bias",
                    at::zeros({graph.type(layer.arg("weight")).shape[0]}));
}

bool lower_linear(Graph& graph, const Node& node, bool has_relu) {
  static const OpPtr op = value_op(
      "cpu_linear", {"input", "prepared", "bias"}, [](const Stack& args, const Node&, const Tile&) {
        return run_linear(args[0].toTensor(), args[1].toTensor(), args[2].toTensor());
      });
  static const OpPtr prepare =
      value_op("prepare_linear", {"weight"}, [](const Stack& args, const Node&, const Tile&) {
        return prepare_linear(args[0].toTensor());
      });
  const auto weights = constant_weights(graph, node);
  if (!weights && !has_drawn_weights(graph, node)) return false;
  const at::Tensor prepared =
      prepare_linear(weights ? weights->first : at::zeros(graph.type(node.args[1]).shape));
  if (!prepared.defined()) return false;
  const Type type = graph.type(node);
  const Operand bias =
      weights ? add_weight_of(graph, node, "bias", weights->second) : bias_or_zeros(graph, node);
  const Operand laid_out = weights
                               ? add_weight_of(graph, node, "prepared", prepared)
                               : graph.append(node, prepare, {node.args[1]}, Type::of(prepared));
  Operand sums = graph.append(node, op, {node.args[0], laid_out, bias}, type);
  if (!prepared.is_mkldnn()) sums = graph.append(node, aten_op("add.Tensor"), {sums, bias}, type);
  return finish_with_relu(graph, node, sums, has_relu);
}

bool lower_convolution(Graph& graph, const Node& node, bool has_relu, const PlanRequest& request) {
  static const OpPtr winograd =
      value_op("winograd", kConvolutionArgs, [](const Stack& args, const Node&, const Tile&) {
        return run_winograd(read_convolution(args), args[1].toTensor(), args[0].toTensor());
      });
  static const OpPtr direct = value_op(
      "cpu_convolution", kConvolutionArgs, [](const Stack& args, const Node&, const Tile&) {
        return run_convolution(read_convolution(args), args[1].toTensor(), args[0].toTensor());
      });
  // Its first argument is the output's size for Winograd's method, or else the input's shape.
  static const OpPtr prepare = value_op(
      "prepare_convolution", kConvolutionArgs, [](const Stack& args, const Node&, const Tile&) {
        const Shape sizes = args[0].toIntVector();
        return sizes.size() == 2 ? prepare_winograd(read_convolution(args), {sizes[0], sizes[1]})
                                 : prepare_convolution(read_convolution(args), sizes);
      });
  const bool is_drawn = node.is("convolution") && has_drawn_weights(graph, node);
  Node layer = node;
  if (is_drawn) {
    layer.arg("weight") =
        add_weight(graph, node.name, at::zeros(graph.type(node.arg("weight")).shape));
    layer.arg("bias") = {};
  }
  auto convolution = as_convolution(graph, layer);
  if (!convolution) return false;
  const Shape& shape = graph.type(node).shape;
  // A single pass is there to be compared with PyTorch's, so it keeps the direct method.
  const at::Tensor points =
      request.n_samples > 1 ? prepare_winograd(*convolution, {shape[2], shape[3]}) : at::Tensor();
  const Shape sizes =
      points.defined() ? Shape{shape[2], shape[3]} : graph.type(node.args[0]).shape_for(2);
  const at::Tensor prepared = points.defined() ? points : prepare_convolution(*convolution, sizes);
  if (!prepared.defined()) return false;
  convolution->has_relu = has_relu && points.defined();
  std::vector<Operand> args = convolution_args(graph, layer, node.args[0], prepared, *convolution);
  if (is_drawn) {
    args[2] = node.arg("weight");
    args[3] = graph.append(node, aten_op("contiguous"), {bias_or_zeros(graph, node)},
                           graph.type(args[3]));
    std::vector<Operand> for_layout = args;
    for_layout[0] = to_operand(sizes);
    for_layout[1] = {};
    args[1] = graph.append(node, prepare, for_layout, Type::of(prepared));
  }
  const Operand sums =
      graph.append(node, points.defined() ? winograd : direct, args, graph.type(node));
  return finish_with_relu(graph, node, sums, has_relu && !points.defined());
}

}  // namespace

Graph use_cpu_kernels(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu()) return graph;
  return rewrite_with_relu(graph, [&](const Node& node, bool has_relu, Graph& result) {
    if (graph.type(node).dtype != at::kFloat) return false;
    if (node.is("cat")) return !has_relu && lower_cat(result, node);
    if (node.is("linear")) return lower_linear(result, node, has_relu);
    if (node.is("max_pool2d")) return lower_pool(result, node, has_relu);
    return lower_convolution(result, node, has_relu, request);
  });
}

}  // namespace dropcast
