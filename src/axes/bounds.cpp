#include "axes/bounds.h"

#include <algorithm>

#include "model/edit.h"
#include "model/frame.h"
#include "model/traits.h"
#include "support/errors.h"

namespace dropcast {
namespace {

Bounds checked(double low, double high) {
  return std::isnan(low) || std::isnan(high) ? Bounds::unknown() : Bounds{low, high};
}

Bounds either(Bounds a, Bounds b) { return {std::min(a.low, b.low), std::max(a.high, b.high)}; }

Bounds scaled(Bounds bounds, double factor) {
  const double a = bounds.low * factor;
  const double b = bounds.high * factor;
  return a < b ? checked(a, b) : checked(b, a);
}

/// One for each argument. Those that are neither a value nor a number are ordinary.
std::vector<Bounds> by_argument(const Node& node, const std::vector<Bounds>& inputs) {
  auto next = inputs.begin();
  return collect(node.args, [&](const Operand& operand) {
    if (operand.is_value()) return *next++;
    return operand.number() ? Bounds::exactly(*operand.number()) : Bounds{};
  });
}

Bounds evaluate(const Graph& graph, const Node& node, const std::vector<Bounds>& inputs) {
  Tensors elements;
  for (const ValueId value : node.inputs()) {
    const Type& type = graph.types[value];
    elements.push_back(
        at::full(Shape(type.rank(), 1), inputs[elements.size()].low, at::kDouble).to(type.dtype));
  }
  try {
    return Bounds::of(Program(graph_of(graph, node)).run(elements, {})[0]);
  } catch (const InputError&) {
    return Bounds::unknown();
  }
}

Bounds choose(Bounds condition, Bounds if_true, Bounds if_false) {
  if (!condition.is_exact()) return either(if_true, if_false);
  return condition.is_zero() ? if_false : if_true;
}

}  // namespace

Bounds Bounds::of(const at::Tensor& constant) {
  if (constant.numel() == 0 || constant.is_complex()) return unknown();
  return checked(constant.min().item<double>(), constant.max().item<double>());
}

Bounds general_bounds(const Node& node, const std::vector<Bounds>& inputs) {
  const Family family = family_of(node);
  const bool forgets = family == Family::kNorm || node.is_any({"softmax", "_safe_softmax"}) ||
                       node.find_arg("is_causal");
  const auto is_huge = [](const Operand& operand) {
    return std::abs(operand.number().value_or(0)) > Bounds::kOrdinary;
  };
  const bool is_ordinary = std::ranges::all_of(inputs, &Bounds::is_ordinary) &&
                           (family == Family::kSlice || std::ranges::none_of(node.args, is_huge));
  return forgets || is_ordinary ? Bounds{} : Bounds::unknown();
}

Bounds pointwise_bounds(const Graph& graph, const Node& node, const std::vector<Bounds>& inputs) {
  if (node.site) {
    const bool keeps_zeros = node.site->masks_elements() || node.site->kind == SiteKind::kChannel;
    return keeps_zeros && inputs[0].is_zero() ? inputs[0] : general_bounds(node, inputs);
  }
  const std::vector<Bounds> args = by_argument(node, inputs);
  if (node.is("full_like")) return evaluate(graph, node, {Bounds::exactly(0)});
  if (std::ranges::all_of(inputs, &Bounds::is_exact)) return evaluate(graph, node, inputs);
  if (node.is("where")) return choose(args[0], args[1], args[2]);
  if (node.is("masked_fill")) return choose(args[1], args[2], args[0]);
  const Bounds general = general_bounds(node, inputs);
  if (node.is_any({"mul", "__and__", "logical_and", "bitwise_and"}) && general.is_ordinary() &&
      (args[0].is_zero() || args[1].is_zero())) {
    return Bounds::exactly(0);
  }
  if (graph.type(node).dtype == at::kBool) {
    const auto is_true = [](Bounds bounds) { return bounds.is_exact() && !bounds.is_zero(); };
    const bool holds =
        node.is_any({"__or__", "logical_or", "bitwise_or"}) && std::ranges::any_of(inputs, is_true);
    return {holds ? 1.0 : 0.0, 1};
  }
  if (general.is_ordinary() || !at::isFloatingType(graph.type(node).dtype)) return general;
  if (node.is("to")) return args[0];
  if (node.is_any({"add", "sub"})) {
    const Bounds other = scaled(args[1], node.is("add") ? args[2].low : -args[2].low);
    return checked(args[0].low + other.low, args[0].high + other.high);
  }
  if (node.is("mul") && args[1].is_exact()) return scaled(args[0], args[1].low);
  return general;
}

}  // namespace dropcast
