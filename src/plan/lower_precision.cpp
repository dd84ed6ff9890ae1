// Products take and give 16 bits, and what only moves values between them moves 16 bits. All else
// is computed in float32 between casts, which the chains take in. So is the last layer's result.

#include <set>

#include "model/edit.h"
#include "model/traits.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// TF32 is off for cuDNN as a whole, so that the audit's reference is true float32.
bool allow_tf32(Graph& graph, const Node& node) {
  std::vector<Operand> args = node.args;
  if (node.op == convolve_op()) {
    args.back() = number(true);
    return replace(graph, node, node.op, args);
  }
  // Its flags: benchmark, deterministic, cudnn_enabled and allow_tf32.
  args.insert(args.end(), {number(false), number(true), number(true), number(true)});
  return node.is("convolution") && replace(graph, node, aten_op("_convolution"), args);
}

bool is_product(const Node& node) {
  return family_of(node) == Family::kProduct ||
         node.is_any(
             {"dropcast::convolve", "dropcast::convolve_relu", "dropcast::fused_attention"});
}

class Narrower {
 public:
  Narrower(const Graph& graph, const PlanRequest& request)
      : graph_(graph),
        links_(graph),
        request_(request),
        dtype_(request.arithmetic == Arithmetic::kHalf ? at::kHalf : at::kBFloat16),
        is_last_(find_last_layers(graph, request)),
        is_wanted_(graph.n_values()),
        result_(graph.without_nodes()) {
    for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
      const Role role = role_of(*node);
      if (role == Role::kWide || (role == Role::kMove && !is_wanted_[node->output()])) continue;
      Node reader = *node;
      each_narrow_operand(reader,
                          [&](const Operand& operand) { is_wanted_[operand.value] = true; });
    }
    for (const Node& node : graph.nodes) add(node);
  }

  Graph result() const { return result_; }

 private:
  enum class Role : uint8_t {
    kWide,
    kProduct,
    kMove,      ///< It may as well take 16 bits.
    kWidening,  ///< It takes 16 bits, and gives float32.
  };

  bool moves(const Node& node) const {
    const Family family = family_of(node);
    if (family == Family::kResample) return !request_.device.is_cpu();
    if (node.is("constant_pad_nd")) return node.number_arg("value") == 0;
    return node.is_any({"reshape", "permute", "slice", "expand", "cat", "dropcast::to_rows",
                        "dropcast::from_rows", "dropcast::pool_windows"});
  }

  /// The axis along which the node is a linear layer with a constant weight, if it is one.
  std::optional<int64_t> linear_axis(const Node& node) const {
    if (!node.is_any({"linear", "dropcast::convolve"})) return std::nullopt;
    const at::Tensor weight = weight_of(graph_, node.args[1]);
    if (!weight.defined() || weight.dim() < 2) return std::nullopt;
    if (node.is("linear")) return graph_.type(node).rank() - 1;
    const auto is_all = [&](const char* name, int64_t size) {
      return node.arg(name).integers() == Shape(weight.dim() - 2, size);
    };
    const bool has_one_tap = weight.numel() == weight.size(0) * weight.size(1) &&
                             is_all("stride", 1) && is_all("padding", 0) &&
                             node.number_arg("groups") == 1 && node.number_arg("transposed") == 0;
    return has_one_tap ? std::optional<int64_t>(1) : std::nullopt;
  }

  Role role_of(const Node& node) const {
    if (node.autocast || graph_.type(node).dtype != at::kFloat || graph_.type(node).numel() == 0)
      return Role::kWide;
    if (node.op == group_scales_op()) return Role::kWidening;
    if (node.outputs.size() != 1) return Role::kWide;
    if (moves(node)) return Role::kMove;
    if (!is_product(node)) return Role::kWide;
    if (!is_last_[node.output()] || node.is("dropcast::fused_attention")) return Role::kProduct;
    return request_.kernels.has(Kernel::kWideProducts) && linear_axis(node) ? Role::kWidening
                                                                            : Role::kWide;
  }

  void each_narrow_operand(Node& node, const std::function<void(Operand&)>& visit) const {
    size_t n_args = role_of(node) == Role::kWidening ? 1 : node.args.size();
    if (node.is("dropcast::fused_attention")) n_args = 3;
    const auto visit_if_float = [&](Operand& operand) {
      if (graph_.type(operand).dtype == at::kFloat) visit(operand);
    };
    for (size_t i = 0; i < n_args; ++i) {
      visit_if_float(node.args[i]);
      std::ranges::for_each(node.args[i].items, visit_if_float);
    }
  }

  Operand append_cast_to(const Node& origin, const Operand& value, at::ScalarType dtype) {
    return result_.append(origin, cast_op(), {value, number(dtype)},
                          result_.type(value).with_dtype(dtype));
  }

  Operand narrow(const Node& origin, const Operand& value) {
    if (twins_.contains(value.value)) return twins_.at(value.value);
    const at::Tensor weight = weight_of(graph_, value);
    const Operand twin = weight.defined() ? add_weight(result_, graph_.weights.at(value.value).name,
                                                       weight.to(dtype_))
                                          : append_cast_to(origin, value, dtype_);
    watched_.insert(twin.value);
    twins_[value.value] = twin;
    return twin;
  }

  /// Any other product passes an overflow on to the next cast. cuDNN's ReLU would hide it.
  Operand watched(const Node& origin, const Operand& value) {
    Operand& twin = twins_.at(value.value);
    if (!watched_.contains(twin.value))
      twin = result_.append(origin, watch_op(), {twin}, result_.type(twin));
    watched_.insert(twin.value);
    return twin;
  }

  Node with_narrow_operands(Node node) {
    each_narrow_operand(node, [&](Operand& operand) {
      const Operand twin = narrow(node, operand);
      operand = node.op == convolve_relu_op() ? watched(node, operand) : twin;
    });
    return node;
  }

  void add_narrow(const Node& given) {
    Node node = with_narrow_operands(given);
    substitute(node, widened_);
    node.outputs = {result_.new_value(graph_.type(given).with_dtype(dtype_))};
    result_.nodes.push_back(node);
    if (role_of(given) == Role::kMove &&
        std::ranges::all_of(node.inputs(), [&](ValueId value) { return watched_.contains(value); }))
      watched_.insert(node.output());
    twins_[given.output()] = Operand::of(node.output());
    replace(result_, given, cast_op(), {Operand::of(node.output()), number(at::kFloat)});
    widened_[given.output()] = Operand::of(given.output());
  }

  void add_last_layer(const Node& node) {
    const at::Tensor weight = weight_of(graph_, node.args[1]).flatten(1).to(dtype_);
    const Operand product =
        append_wide_product(result_, node, narrow(node, node.args[0]), weight, *linear_axis(node));
    finish_with_bias(result_, node, append_cast_to(node, product, at::kFloat));
  }

  /// Between convolutions, a sum that goes on to several layers is most of the traffic. A
  /// transformer's is little of it, and stays float32.
  bool is_image_residual(const Node& node) const {
    return node.is("add") && !is_last_[node.output()] && graph_.type(node).dtype == at::kFloat &&
           links_.users(node.output()).size() > 1 &&
           std::ranges::any_of(node.args, [&](const Operand& operand) {
             return links_.producer(operand, {"dropcast::convolve"}) != nullptr;
           });
  }

  void add_wide(Node node) {
    const bool is_kept_narrow = is_wanted_[node.output()] || is_image_residual(node);
    substitute(node, widened_);
    // TF32 rounds the operands as fp16 does.
    if (node.op == convolve_op() && !node.autocast) node.arg("allows_tf32") = number(true);
    result_.nodes.push_back(node);
    const Family family = family_of(node);
    if (!is_kept_narrow || (family != Family::kPointwise && family != Family::kNorm)) return;
    // All read the 16 bits, so that a chain need not store the float32.
    widened_[node.output()] =
        append_cast_to(node, narrow(node, Operand::of(node.output())), at::kFloat);
  }

  void add(const Node& node) {
    const Role role = role_of(node);
    const bool has_16_bits =
        std::ranges::all_of(node.inputs(), [&](ValueId value) { return widened_.contains(value); });
    if (role == Role::kProduct ||
        (role == Role::kMove && (has_16_bits || is_wanted_[node.output()]))) {
      add_narrow(node);
    } else if (role != Role::kWidening) {
      add_wide(node);
    } else if (node.op == group_scales_op()) {
      result_.nodes.push_back(with_narrow_operands(node));
    } else {
      add_last_layer(node);
    }
  }

  const Graph& graph_;
  Links links_;
  const PlanRequest& request_;
  at::ScalarType dtype_;
  std::vector<bool> is_last_;
  std::vector<bool> is_wanted_;  ///< In 16 bits, by a product.
  Graph result_;
  std::map<ValueId, Operand> twins_;  ///< In 16 bits.
  /// For a value that is kept in 16 bits, what stands for it.
  std::map<ValueId, Operand> widened_;
  std::set<ValueId> watched_;  ///< The twins whose overflow has been noted by now.
};

}  // namespace

std::vector<bool> find_last_layers(const Graph& graph, const PlanRequest& request) {
  std::vector<bool> is_last(graph.n_values());
  for (const ValueId output : graph.outputs) is_last[output] = request.has_last_layers;
  for (auto node = graph.nodes.rbegin(); node != graph.nodes.rend(); ++node) {
    if (is_product(*node) ||
        std::ranges::none_of(node->outputs, [&](ValueId value) { return is_last[value]; }))
      continue;
    for (const ValueId value : node->inputs()) is_last[value] = true;
  }
  return is_last;
}

Graph lower_precision(const Graph& graph, const PlanRequest& request) {
  if (request.arithmetic == Arithmetic::kTf32)
    return rewrite(graph, [](const Node& node, Graph& result) { return allow_tf32(result, node); });
  return is_16_bits(request.arithmetic) ? Narrower(graph, request).result() : graph;
}

}  // namespace dropcast
