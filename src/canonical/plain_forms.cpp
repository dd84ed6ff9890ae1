#include "canonical/forms.h"
#include "canonical/views.h"
#include "model/edit.h"

namespace dropcast {
namespace {

/// Appends `op` in place of the node.
Operand append_as(Graph& graph, const Node& node, const std::string& op,
                  std::vector<Operand> args) {
  return graph.append(node, aten_op(op), std::move(args), graph.type(node));
}

std::optional<Operand> copy_form(Graph& graph, const Node& node) {
  if (node.is_any({"alias", "detach", "clone", "contiguous", "lift_fresh", "lift_fresh_copy", "to",
                   "_to_copy", "type_as"})) {
    return append_cast(graph, node, node.args[0], graph.type(node).dtype);
  }
  if (node.is_any({"copy", "fill"}) && node.args[1].is_value()) {
    return append_resized(graph, node, "expand",
                          append_cast(graph, node, node.args[1], graph.type(node).dtype),
                          graph.type(node));
  }
  // These read memory by its strides, which the rewrites are free to choose.
  if (node.is_any({"view_as_complex", "view"})) {
    std::vector<Operand> args = node.args;
    args[0] = graph.append(node, aten_op("contiguous"), {args[0]}, graph.type(args[0]));
    return graph.append(node, node.op, args, graph.type(node));
  }
  return std::nullopt;
}

std::optional<Operand> filling_form(Graph& graph, const Node& node) {
  const bool follows =
      node.is_any({"zeros_like", "empty_like", "ones_like", "full_like", "zero", "fill", "copy"});
  if (!follows && !node.is_any({"new_zeros", "new_empty", "new_empty_strided", "new_ones",
                                "new_full", "empty", "empty_strided", "empty_permuted"})) {
    return std::nullopt;
  }
  Operand value = number(node.is_any({"ones_like", "new_ones"}) ? 1 : 0);
  if (node.is_any({"fill", "copy"})) value = node.args[1];
  if (node.find_arg("fill_value")) value = node.arg("fill_value");
  const Type& type = graph.type(node);
  return append_as(graph, node, follows ? "full_like" : "full",
                   {follows ? node.args[0] : sizes_of(type), value, number(type.dtype)});
}

/// One size for each axis of the kernel.
Shape spatial_sizes(const Operand& operand, int64_t n_axes) {
  Shape sizes = operand.integers().value_or(Shape{});
  sizes.resize(n_axes, sizes.empty() ? 0 : sizes[0]);
  return sizes;
}

std::optional<Operand> convolution_form(Graph& graph, const Node& node) {
  if (!node.is_any({"conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d",
                    "conv_transpose3d", "convolution", "_convolution_mode"})) {
    return std::nullopt;
  }
  const Shape& kernel = graph.type(node.args[1]).shape;
  const int64_t n_axes = std::ssize(kernel) - 2;
  const auto sizes = [&](const char* name) {
    return spatial_sizes(node.find_arg(name) ? node.arg(name) : Operand(), n_axes);
  };
  const auto batched = [&](const Type& type) {
    return type.rank() == n_axes + 2 ? type.shape : with_rows(1, type.shape);
  };
  Operand input = append_reshape(graph, node, node.args[0], batched(graph.type(node.args[0])));
  Shape padding = sizes("padding");
  if (const c10::IValue& word = node.arg("padding").constant;
      word.isString() && word.toStringRef() == "same") {
    // An odd total has its extra zero at the end.
    Shape extra;
    Type padded = graph.type(input);
    for (int64_t axis = n_axes; axis-- > 0;) {
      const int64_t total = (kernel[axis + 2] - 1) * sizes("dilation")[axis];
      padding[axis] = total / 2;
      extra.insert(extra.end(), {0, total % 2});
      padded.shape[axis + 2] += total % 2;
    }
    if (padded != graph.type(input))
      input = graph.append(node, aten_op("constant_pad_nd"), {input, to_operand(extra)}, padded);
  }
  const bool is_transposed =
      node.op->name.starts_with("conv_transpose") || node.number_arg("transposed") == 1;
  const Operand output =
      graph.append(node, aten_op("convolution"),
                   {input, node.args[1], node.args[2], to_operand(sizes("stride")),
                    to_operand(padding), to_operand(sizes("dilation")), number(is_transposed),
                    to_operand(sizes("output_padding")), node.arg("groups")},
                   graph.type(node).with_shape(batched(graph.type(node))));
  return append_reshape(graph, node, output, graph.type(node).shape);
}

std::optional<Operand> product_form(Graph& graph, const Node& node) {
  if (node.is_any({"mm", "bmm", "mv", "dot"}))
    return append_as(graph, node, "matmul", {node.args[0], node.args[1]});
  if (!node.is_any({"addmm", "baddbmm"})) return std::nullopt;
  const Type& type = graph.type(node);
  const Type& bias = graph.type(node.args[0]);
  const bool is_plain = node.number_arg("alpha") == 1 && node.number_arg("beta") == 1;
  if (node.is("addmm") && is_plain && bias.shape == Shape{type.shape[1]}) {
    return append_as(
        graph, node, "linear",
        {node.args[1], append_permute(graph, node, node.args[2], {1, 0}), node.args[0]});
  }
  Operand product = append_as(graph, node, "matmul", {node.args[1], node.args[2]});
  if (node.number_arg("alpha") != 1)
    product = append_as(graph, node, "mul.Tensor", {product, node.arg("alpha")});
  if (node.number_arg("beta") == 0) return product;
  return append_as(graph, node, "add.Tensor",
                   {product, append_cast(graph, node, node.args[0], type.dtype), node.arg("beta")});
}

std::optional<Operand> norm_form(Graph& graph, const Node& node) {
  const auto arg = [&](const char* name) { return node.arg(name); };
  if (node.is_any({"layer_norm", "native_layer_norm"})) {
    return append_as(
        graph, node, "layer_norm",
        {node.args[0], arg("normalized_shape"), arg("weight"), arg("bias"), arg("eps")});
  }
  if (node.is_any({"group_norm", "native_group_norm"})) {
    return append_as(graph, node, "group_norm",
                     {node.args[0], arg(node.is("group_norm") ? "num_groups" : "group"),
                      arg("weight"), arg("bias"), arg("eps")});
  }
  if (!node.is("instance_norm")) return std::nullopt;
  std::vector<Operand> args = node.args;
  args.back() = number(true);
  return append_as(graph, node, "instance_norm", args);
}

std::optional<Operand> renamed_form(Graph& graph, const Node& node) {
  if (node.is_any({"softmax", "_softmax", "log_softmax", "_log_softmax"})) {
    const Type& type = graph.type(node);
    return append_as(graph, node,
                     node.is_any({"softmax", "_softmax"}) ? "softmax.int" : "log_softmax.int",
                     {append_cast(graph, node, node.args[0], type.dtype),
                      number(axis_of(node.arg("dim"), type.rank()))});
  }
  if (node.is_any({"max", "min"}) && node.find_arg("dim")) {
    return append_as(
        graph, node, "a" + node.op->name,
        {node.args[0], Operand::list(c10::IntType::get(), {node.arg("dim")}), node.arg("keepdim")});
  }
  if (node.op->name.starts_with("max_pool") && node.op->name.ends_with("_with_indices"))
    return append_as(graph, node, node.op->name.substr(0, node.op->name.find("_with")), node.args);
  if (node.is_any({"add", "sub", "mul", "div"}) &&
      node.op->handle->schema().overload_name() == "Scalar")
    return append_as(graph, node, node.op->name + ".Tensor", node.args);
  if (node.is("log_sigmoid_forward")) return append_as(graph, node, "log_sigmoid", node.args);
  if (node.is("pad") && node.arg("mode").constant.toStringRef() == "constant") {
    return append_as(
        graph, node, "constant_pad_nd",
        {node.args[0], node.args[1], node.args[3].is_none() ? number(0) : node.args[3]});
  }
  return std::nullopt;
}

}  // namespace

std::optional<Operand> append_plain_form(Graph& graph, const Node& node) {
  for (const auto form :
       {copy_form, filling_form, convolution_form, product_form, norm_form, renamed_form}) {
    if (auto result = form(graph, node)) return result;
  }
  return std::nullopt;
}

}  // namespace dropcast
