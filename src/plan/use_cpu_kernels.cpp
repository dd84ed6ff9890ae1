// Linear layers, convolutions and max-pooling on prepared weights and channels-last images.

#include "kernels/dense.h"
#include "kernels/line_convolution.h"
#include "model/edit.h"
#include "plan/chain_op.h"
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
        const Tensors parts = collect(args[0].toTensorVector(),
                                      [](const at::Tensor& part) { return part.movedim(1, -1); });
        return at::cat(parts, -1).movedim(-1, 1);
      });
  return node.number_arg("dim") == 1 && graph.type(node).rank() >= 4 &&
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
  static const OpPtr op = value_op("cpu_linear", {"input", "prepared", "bias", "has_relu"},
                                   [](const Stack& args, const Node&, const Tile&) {
                                     return run_linear(args[0].toTensor(), args[1].toTensor(),
                                                       args[2].toTensor(), args[3].toBool());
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
  const bool takes_relu = has_relu && !prepared.is_mkldnn();
  const Operand sums =
      graph.append(node, op, {node.args[0], laid_out, bias, number(takes_relu)}, type);
  return finish_with_relu(graph, node, sums, has_relu && !takes_relu);
}

/// The ops below take the input, the prepared weight, and then the arguments of ATen's.
const std::vector<std::string> kCpuConvolutionArgs = {
    "input",    "prepared",   "weight",         "bias",   "stride",  "padding",
    "dilation", "transposed", "output_padding", "groups", "has_relu"};

ConvolutionShape shape_in(at::ArrayRef<c10::IValue> args) {
  return {args[4].toIntVector(), args[5].toIntVector(), args[6].toIntVector(),
          args[7].toBool(),      args[8].toIntVector(), args[9].toInt()};
}

/// After the input, each layer has those arguments, with its activation as the last.
std::vector<LineLayer> line_layers_in(at::ArrayRef<c10::IValue> args) {
  const size_t n_each = kCpuConvolutionArgs.size() - 1;
  std::vector<LineLayer> layers;
  for (; args.size() > 1; args = args.slice(n_each)) {
    layers.push_back({args[1].toTensor(), args[2].toTensor(), args[3].toTensor(), shape_in(args),
                      read_function(args[n_each])});
  }
  return layers;
}

/// For the last two axes.
Convolution planes_in(const Stack& args) {
  const ConvolutionShape shape = shape_in(args);
  const auto pair = [](const Shape& sizes) { return Pair{sizes.end()[-2], sizes.back()}; };
  return {args[2].toTensor(),   args[3].toTensor(),
          pair(shape.stride),   pair(shape.padding),
          pair(shape.dilation), shape.n_groups,
          args[10].toBool(),    shape.padding.size() == 3 ? shape.padding[0] : 0};
}

/// A way to convolve. In `prepare`, the first two arguments are the shapes of the input and of the
/// output, and it gives nothing for a layer that it is not the best for.
struct ConvolutionMethod {
  using Function = at::Tensor (*)(const Stack&);

  ConvolutionMethod(const std::string& name, Function make_weight, Function convolve)
      : prepare(make_weight),
        prepare_op(value_op(
            "prepare_" + name, kCpuConvolutionArgs,
            [=](const Stack& args, const Node&, const Tile&) { return make_weight(args); })),
        run_op(value_op(
            name, kCpuConvolutionArgs,
            [=](const Stack& args, const Node&, const Tile&) { return convolve(args); })) {}

  Function prepare;
  OpPtr prepare_op;
  OpPtr run_op;
};

at::Tensor prepare_for_winograd(const Stack& args) {
  const ConvolutionShape shape = shape_in(args);
  const Shape output = args[1].toIntVector();
  if (shape.is_transposed || shape.stride.size() == 1 || shape.stride[0] != 1 ||
      shape.dilation[0] != 1)
    return {};
  return prepare_winograd(planes_in(args), {output.end()[-2], output.back()});
}

// oneDNN is as fast on images that have channels enough for a vector, where a layer has enough
// arithmetic to hide its reading and writing.
at::Tensor prepare_for_lines(const Stack& args) {
  const ConvolutionShape shape = shape_in(args);
  const Shape output = args[1].toIntVector();
  const at::Tensor weight = args[2].toTensor();
  const bool is_narrow = (output[1] < 16 || weight.size(1) < 8) && output.back() * output[1] >= 64;
  const bool is_light =
      is_depthwise(weight, shape) ? output.back() >= 7 : is_narrow || is_pointwise(weight, shape);
  const bool is_better = shape.is_transposed || shape.stride.size() == 1 || is_light;
  return is_better ? prepare_lines(weight, shape) : at::Tensor();
}

/// oneDNN takes a signal as an image of one line.
Stack with_two_axes(Stack args) {
  if (args[4].toIntVector().size() > 1) return args;
  for (const auto& [position, first] : {std::pair{4, 1}, {5, 0}, {6, 1}})
    args[position] = Shape{first, args[position].toIntVector()[0]};
  args[0] = args[0].isTensor() ? c10::IValue(args[0].toTensor().unsqueeze(2))
                               : Shape{args[0].toIntVector()[0], args[0].toIntVector()[1], 1,
                                       args[0].toIntVector()[2]};
  args[2] = args[2].toTensor().unsqueeze(2);
  return args;
}

const std::vector<ConvolutionMethod>& convolution_methods() {
  static const std::vector<ConvolutionMethod> methods = {
      {"winograd", prepare_for_winograd,
       [](const Stack& args) {
         return run_winograd(planes_in(args), args[1].toTensor(), args[0].toTensor());
       }},
      {"convolve_lines", prepare_for_lines,
       [](const Stack& args) { return convolve_lines(args[0].toTensor(), line_layers_in(args)); }},
      {"cpu_convolution",
       [](const Stack& given) {
         const Stack args = with_two_axes(given);
         return args[7].toBool() ? at::Tensor()
                                 : prepare_convolution(args[2].toTensor(), shape_in(args),
                                                       args[0].toIntVector());
       },
       [](const Stack& given) {
         const Stack args = with_two_axes(given);
         const at::Tensor images = run_convolution(args[0].toTensor(), args[1].toTensor(),
                                                   args[3].toTensor(), shape_in(args));
         return given[0].toTensor().dim() == 3 ? images.squeeze(2) : images;
       }}};
  return methods;
}

bool lower_convolution(Graph& graph, const Node& node, bool has_relu, const PlanRequest& request) {
  const Type type = graph.type(node);
  const Type weight_type = graph.type(node.arg("weight"));
  const bool is_transposed = node.number_arg("transposed") == 1;
  const at::Tensor constant = weight_of(graph, node.arg("weight"));
  const bool has_constants = constant.defined() && (node.arg("bias").is_none() ||
                                                    weight_of(graph, node.arg("bias")).defined());
  if (type.numel() == 0 || weight_type.dtype != at::kFloat || weight_type.numel() == 0 ||
      !(has_constants || (!is_transposed && has_drawn_weights(graph, node))))
    return false;
  const at::Tensor zeros = at::zeros({type.shape[1]});
  const Operand input_shape = to_operand(graph.type(node.args[0]).shape_for(2));
  std::vector<Operand> args{input_shape, to_operand(type.shape)};
  args.insert(args.end(), node.args.begin() + 1, node.args.end());
  args.push_back(number(false));
  Stack known = collect(args, [](const Operand& arg) {
    return arg.is_list() ? c10::IValue(arg.integers().value_or(Shape())) : arg.constant;
  });
  known[2] = constant.defined() ? constant : at::zeros(weight_type.shape);
  known[3] = zeros;
  for (const ConvolutionMethod& method : convolution_methods()) {
    // A single pass is there to be compared with PyTorch's, so it keeps the direct method.
    const bool is_winograd = &method == convolution_methods().data();
    const at::Tensor prepared =
        is_winograd && request.n_samples == 1 ? at::Tensor() : method.prepare(known);
    if (!prepared.defined()) continue;
    if (args[3].is_none()) {
      args[3] = add_weight(graph, node.name + ", bias", zeros);
    } else {
      args[3] = has_constants
                    ? add_weight_of(graph, node, "bias", weight_of(graph, args[3]).contiguous())
                    : graph.append(node, aten_op("contiguous"), {args[3]}, graph.type(args[3]));
    }
    args[1] = constant.defined() ? add_weight_of(graph, node, "prepared", prepared)
                                 : graph.append(node, method.prepare_op, args, Type::of(prepared));
    args[0] = node.args[0];
    args.back() = is_winograd ? number(has_relu) : Operand();
    return finish_with_relu(graph, node, graph.append(node, method.run_op, args, type),
                            has_relu && !is_winograd);
  }
  return false;
}

}  // namespace

Graph use_cpu_kernels(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu()) return graph;
  return rewrite_with_relu(graph, [&](const Node& node, bool has_relu, Graph& result) {
    if (graph.type(node).dtype != at::kFloat) return false;
    if (node.is("cat")) return !has_relu && lower_cat(result, node);
    if (node.is("linear")) return lower_linear(result, node, has_relu);
    if (node.is("max_pool2d")) return lower_pool(result, node, has_relu);
    return node.is("convolution") && lower_convolution(result, node, has_relu, request);
  });
}

}  // namespace dropcast
