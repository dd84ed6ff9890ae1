// The steps of a chain that each kind of node comes to.

#include <cfloat>

#include "model/edit.h"
#include "plan/chain_op.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

using MaybeSteps = std::optional<PlannedSteps>;

PlannedStep scaling(double factor, double term = 0) { return {StepKind::kScale, {}, factor, term}; }
PlannedStep clamping(double low, double high) { return {StepKind::kClamp, {}, low, high}; }

MaybeSteps function_steps(const Graph& graph, const Node& node) {
  constexpr double kSeluAlpha = 1.6732632423543772;
  constexpr double kSeluScale = 1.0507009873554805;
  static const std::map<std::string, PlannedSteps> fixed = {
      {"relu", {clamping(0, INFINITY)}},
      {"relu6", {clamping(0, 6)}},
      {"neg", {scaling(-1)}},
      {"hardsigmoid", {scaling(1.0 / 6, 0.5), clamping(0, 1)}},
      {"hardswish", {{StepKind::kHardSwish}}},
      {"selu", {{StepKind::kElu, {}, kSeluAlpha * kSeluScale, kSeluScale, 1}}},
      {"sigmoid", {{StepKind::kSigmoid}}},
      {"silu", {{StepKind::kSilu}}},
      {"tanh", {{StepKind::kTanh}}}};
  if (const auto found = fixed.find(node.op->name); found != fixed.end()) return found->second;
  if (node.is("prelu")) {
    const at::Tensor slope = weight_of(graph, node.args[1]);
    if (!slope.defined() || slope.numel() != 1) return std::nullopt;
    return {{{StepKind::kLeakyRelu, {}, slope.item<double>()}}};
  }
  if (node.is("gelu")) {
    const bool is_tanh = node.arg("approximate").constant.toStringRef() == "tanh";
    return {{{is_tanh ? StepKind::kTanhGelu : StepKind::kGelu}}};
  }
  if (!node.is_any({"leaky_relu", "elu", "celu", "hardtanh", "clamp", "clamp_min", "clamp_max"}))
    return std::nullopt;
  std::vector<double> numbers;
  for (size_t i = 1; i < node.args.size(); ++i) {
    const auto given = number_of(graph, node.args[i]);
    if (given ? std::isnan(*given) : !node.args[i].is_none()) return std::nullopt;
    numbers.push_back(given.value_or(i == 1 ? -INFINITY : INFINITY));
  }
  const double first = numbers[0];
  if (node.is("leaky_relu")) return {{{StepKind::kLeakyRelu, {}, first}}};
  if (node.is("celu")) return {{{StepKind::kElu, {}, first, 1, 1 / first}}};
  if (node.is("elu")) return {{{StepKind::kElu, {}, first * numbers[1], numbers[1], numbers[2]}}};
  if (node.is("clamp_max")) return {{clamping(-INFINITY, first)}};
  return {{clamping(first, node.is("clamp_min") ? INFINITY : numbers[1])}};
}

MaybeSteps arithmetic_steps(const Graph& graph, const Node& node, ValueId x) {
  const bool is_first = node.args[0].value == x;
  const Operand& other = node.args[is_first ? 1 : 0];
  const auto constant = number_of(graph, other);
  if (other.value == x || (!constant && !is_gpu_dtype(graph.type(other).dtype)))
    return std::nullopt;
  if (node.is("mul"))
    return {{constant ? scaling(*constant) : PlannedStep{StepKind::kMultiply, other}}};
  if (node.is("div")) {
    if (!is_first || node.args.size() != 2) return std::nullopt;
    // Multiplying by the inverse would not do: 41 times that of 41 is under 1, which a floor shows.
    return {{constant ? PlannedStep{StepKind::kQuotient, {}, *constant}
                      : PlannedStep{StepKind::kDivide, other}}};
  }
  const auto alpha = node.number_arg("alpha");
  if (!alpha) return std::nullopt;
  // The result is the sum of both arguments, with these factors.
  std::array factors{1.0, node.is("add") ? *alpha : -*alpha};
  if (node.is("rsub")) std::swap(factors[0], factors[1]);
  if (!is_first) std::swap(factors[0], factors[1]);
  if (constant) return {{scaling(factors[0], factors[1] * *constant)}};
  PlannedSteps steps{{StepKind::kAdd, other, factors[1]}};
  if (factors[0] != 1) steps.insert(steps.begin(), scaling(factors[0]));
  return steps;
}

MaybeSteps frozen_norm_steps(Graph& graph, const Node& norm) {
  const auto affine = frozen_affine(graph, norm);
  if (!affine) return std::nullopt;
  Shape shape(graph.type(norm).rank() - 1, 1);
  shape[0] = -1;
  const auto add = [&](const at::Tensor& numbers) {
    return add_weight(graph, norm.name, numbers.to(at::kFloat).reshape(shape));
  };
  return {{{StepKind::kMultiply, add(affine->first)}, {StepKind::kAdd, add(affine->second), 1}}};
}

MaybeSteps line_steps(const Graph& graph, const Node& node) {
  const Type& type = graph.type(node);
  const int64_t last = type.rank() - 1;
  if (type.shape[last] > kLongestLine || (type.rows && type.rows->axis == last))
    return std::nullopt;
  if (node.is("softmax"))
    return node.number_arg("dim") == last ? MaybeSteps{{{StepKind::kSoftmax}}} : std::nullopt;
  const auto epsilon = node.arg("eps").is_none() && type.dtype == at::kFloat
                           ? std::optional<double>(FLT_EPSILON)
                           : node.arg("eps").number();
  if (node.arg("normalized_shape").items.size() != 1 || !epsilon) return std::nullopt;
  PlannedSteps steps{
      {node.is("rms_norm") ? StepKind::kRmsNorm : StepKind::kLayerNorm, {}, *epsilon}};
  if (!node.arg("weight").is_none()) steps.push_back({StepKind::kMultiply, node.arg("weight")});
  if (node.find_arg("bias") && !node.arg("bias").is_none())
    steps.push_back({StepKind::kAdd, node.arg("bias"), 1});
  return steps;
}

}  // namespace

std::optional<PlannedSteps> steps_of(Graph& graph, const Node& node, ValueId x) {
  if (node.is_any({"add", "sub", "rsub", "mul", "div"})) return arithmetic_steps(graph, node, x);
  if (node.args[0].value != x || std::ranges::count(node.inputs(), x) != 1) return std::nullopt;
  if (node.op == cast_op() || node.op == split_op()) return PlannedSteps();
  if (node.op == site_op()) {
    const Site& site = *node.site;
    const bool is_mask =
        site.is_dropout() && !site.masks_channels() && site.stream.layout == graph.type(node).rows;
    return is_mask ? MaybeSteps{{{StepKind::kMask}}} : std::nullopt;
  }
  if (node.is_any({"batch_norm", "instance_norm"})) return frozen_norm_steps(graph, node);
  if (node.is_any({"layer_norm", "rms_norm", "softmax"})) return line_steps(graph, node);
  return function_steps(graph, node);
}

}  // namespace dropcast
