#include "plan/gpu_ops.h"

#include "kernels/chain.h"
#include "kernels/gpu_layers.h"
#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

ConvolutionShape read_shape(const Stack& args) {
  return {args[2].toIntVector(), args[3].toIntVector(), args[4].toIntVector(), false, {},
          args[5].toInt()};
}

}  // namespace

const OpPtr& convolve_op() {
  static const OpPtr op =
      value_op("convolve",
               {"input", "weight", "stride", "padding", "dilation", "groups", "transposed",
                "output_padding", "allows_tf32"},
               [](const Stack& args, const Node&, const Tile&) {
                 ConvolutionShape shape = read_shape(args);
                 shape.is_transposed = args[6].toBool();
                 shape.output_padding = args[7].toIntVector();
                 return convolve(args[0].toTensor(), args[1].toTensor(), shape, args[8].toBool());
               });
  return op;
}

const OpPtr& convolve_relu_op() {
  static const OpPtr op =
      value_op("convolve_relu",
               {"input", "weight", "stride", "padding", "dilation", "groups", "bias", "residual"},
               [](const Stack& args, const Node&, const Tile&) {
                 return convolve_with_relu(
                     args[0].toTensor(), args[1].toTensor(), args[6].toTensor(),
                     args[7].isNone() ? at::Tensor() : args[7].toTensor(), read_shape(args));
               });
  return op;
}

const OpPtr& pool_windows_op() {
  static const OpPtr op = value_op(
      "pool_windows", {"input", "window"}, [](const Stack& args, const Node&, const Tile&) {
        return pool_whole_windows(args[0].toTensor(), args[1].toIntVector());
      });
  return op;
}

const OpPtr& group_scales_op() {
  static const OpPtr op =
      own_op("group_scales", {"input", "shift", "weight", "bias", "groups", "eps"},
             [](Stack& args, const Node&, const Tile&) {
               const auto [scales, offsets] =
                   group_norm_scales(args[0].toTensor(), args[1].toTensor(), args[2].toTensor(),
                                     args[3].toTensor(), args[4].toInt(), args[5].toDouble());
               args = {scales, offsets};
             });
  return op;
}

const OpPtr& cast_op() {
  static const OpPtr op =
      value_op("cast", {"input", "dtype"}, [](const Stack& args, const Node&, const Tile& tile) {
        at::Tensor result = args[0].toTensor().to(args[1].toScalarType());
        if (tile.overflow.defined()) tile.overflow.bitwise_or_(~result.isfinite().all());
        return result;
      });
  return op;
}

const OpPtr& watch_op() {
  static const OpPtr op =
      value_op("watch", {"input"}, [](const Stack& args, const Node&, const Tile& tile) {
        if (tile.overflow.defined())
          run_chain({{{.operand = args[0].toTensor(), .is_watched = true}}}, tile);
        return args[0];
      });
  return op;
}

const OpPtr& split_op() {
  static const OpPtr op = own_op("split", {"input", "format", "axis"}, {});
  return op;
}

Operand append_wide_product(Graph& graph, const Node& layer, const Operand& input,
                            const at::Tensor& weight, int64_t axis) {
  static const OpPtr op = value_op("wide_product", {"input", "weight", "outputs", "axis"},
                                   [](const Stack& args, const Node&, const Tile&) {
                                     return wide_product(args[0].toTensor(), args[1].toTensor(),
                                                         args[2].toInt(), args[3].toInt());
                                   });
  // cuBLAS's fast kernels want aligned lines in the result too.
  const at::Tensor padded = pad_last_axis(weight.t(), kVector).t().contiguous();
  return graph.append(
      layer, op,
      {input, add_weight_of(graph, layer, "padded", padded), number(weight.size(0)), number(axis)},
      graph.type(layer));
}

bool finish_with_bias(Graph& graph, const Node& layer, const Operand& value) {
  if (layer.find_arg("bias") && !layer.arg("bias").is_none())
    return replace(graph, layer, aten_op("add.Tensor"), {value, layer.arg("bias")});
  TORCH_CHECK(graph.nodes.back().output() == value.value);
  graph.nodes.back().outputs = layer.outputs;
  return true;
}

}  // namespace dropcast
