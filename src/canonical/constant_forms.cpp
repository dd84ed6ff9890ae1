#include <algorithm>

#include "canonical/canonical.h"
#include "canonical/forms.h"
#include "canonical/views.h"
#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

std::optional<Operand> linear_form(Graph& graph, const Node& node) {
  if (!node.is("matmul") || !weight_of(graph, node.args[1]).defined() ||
      graph.type(node.args[1]).rank() != 2)
    return std::nullopt;
  return graph.append(node, aten_op("linear"),
                      {node.args[0], append_permute(graph, node, node.args[1], {1, 0})},
                      graph.type(node));
}

/// A trace has tensors where an export has numbers. Other operands without all of the result's axes
/// get them, so that there is one for their rows.
std::optional<Operand> pointwise_form(Graph& graph, const Node& node) {
  if (family_of(node) != Family::kPointwise || node.site) return std::nullopt;
  const Type& type = graph.type(node);
  std::vector<Operand> args = node.args;
  for (Operand& operand : args) {
    const Type& given = graph.type(operand);
    if (const at::Tensor weight = weight_of(graph, operand); weight.defined()) {
      // A number promotes as a tensor without axes does, unless it is of a higher kind.
      if (weight.dim() == 0 && &operand == &args[1] && node.is_any({"add", "sub", "mul", "div"}) &&
          graph.type(args[0]).dtype == type.dtype && graph.type(args[0]).rank() > 0) {
        operand = number(weight.item());
      }
    } else if (given.is_tensor() && given.rank() < type.rank() &&
               (given.rank() > 0 || given.dtype == type.dtype) && !node.is("masked_fill")) {
      Shape shape = given.shape;
      shape.insert(shape.begin(), type.rank() - given.rank(), 1);
      operand = append_reshape(graph, node, operand, shape);
    }
  }
  return graph.append(node, node.op, args, type);
}

/// `x[mask] = value`, where all chosen places get the same.
std::optional<Operand> masked_write_form(Graph& graph, const Node& node) {
  if (!node.is("index_put") || node.number_arg("accumulate") != 0) return std::nullopt;
  const std::vector<Operand>& indices = node.arg("indices").items;
  const auto mask = std::ranges::find_if_not(indices, &Operand::is_none);
  if (mask == indices.end() || graph.type(*mask).dtype != at::kBool ||
      !std::all_of(mask + 1, indices.end(), std::mem_fn(&Operand::is_none))) {
    return std::nullopt;
  }
  const Type& type = graph.type(node);
  Shape shape = graph.type(*mask).shape;
  shape.insert(shape.begin(), mask - indices.begin(), 1);
  Operand value = node.arg("values");
  if (graph.type(value).rank() > type.rank() - std::ssize(shape) && graph.type(value).numel() != 1)
    return std::nullopt;
  if (graph.type(value).numel() == 1) value = append_reshape(graph, node, value, {});
  if (!value.is_value())
    value = graph.append(node, aten_op("scalar_tensor"), {value, number(type.dtype)},
                         type.with_shape({}));
  shape.resize(type.rank(), 1);
  return graph.append(node, aten_op("where.self"),
                      {append_reshape(graph, node, *mask, shape),
                       append_cast(graph, node, value, type.dtype), node.args[0]},
                      type);
}

/// Indexing that takes each element once and in order is a reshape. Constant flags are positions.
std::optional<Operand> indexing_form(Graph& graph, const Node& node) {
  if (!node.is_any({"index", "index_put"})) return std::nullopt;
  Node changed = node;
  std::vector<Operand>& indices = changed.arg("indices").items;
  indices.clear();
  for (const Operand& index : node.arg("indices").items) {
    const at::Tensor constant = weight_of(graph, index);
    if (!constant.defined() || !is_flags(graph.type(index))) {
      indices.push_back(index);
      continue;
    }
    for (const at::Tensor& positions : constant.nonzero().unbind(1))
      indices.push_back(add_weight(graph, "constant", positions.contiguous()));
  }
  const Type& self = graph.type(node.args[0]);
  const Type& type = graph.type(node);
  bool is_in_order =
      node.is("index") && std::ssize(indices) == self.rank() && self.numel() == type.numel();
  int64_t last = -1;
  for (int64_t axis = 0; is_in_order && axis < self.rank(); ++axis) {
    const at::Tensor constant = weight_of(graph, indices[axis]);
    is_in_order = constant.defined();
    if (!is_in_order || self.shape[axis] == 1) continue;
    const auto counted = counting_axis(constant, self.shape[axis]);
    const int64_t place = counted ? *counted + type.rank() - constant.dim() : -1;
    is_in_order = place > std::exchange(last, place);
  }
  if (is_in_order) return append_reshape(graph, node, node.args[0], type.shape);
  return graph.append(node, node.op, changed.args, type);
}

}  // namespace

std::optional<Operand> append_form_with_constants(Graph& graph, const Node& node) {
  for (const auto form : {linear_form, pointwise_form, masked_write_form, indexing_form}) {
    if (auto result = form(graph, node)) return result;
  }
  return std::nullopt;
}

}  // namespace dropcast
