#include "canonical/specialise.h"

#include <algorithm>

#include "model/edit.h"
#include "model/frame.h"
#include "model/traits.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Whether two tensors are the same elements of one memory.
bool is_same_view(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.storage_offset() != b.storage_offset()) return false;
  for (int64_t axis = 0; axis < a.dim(); ++axis) {
    if (a.size(axis) > 1 && a.stride(axis) != b.stride(axis)) return false;
  }
  return true;
}

class Specialiser {
 public:
  Specialiser(const Graph& graph, const Tensors& examples)
      : frame_(graph, clone(examples), {examples[0].device(), examples[0].size(0)}),
        varies_(find_dependents(graph, graph.inputs,
                                [](const Node& node) { return node.site.has_value(); })),
        result_{graph.without_nodes(), std::vector<bool>(graph.n_values())} {
    for (const ValueId input : graph.inputs) describe(input);
    for (const auto& entry : graph.weights) describe(entry.first);
    const Lifetimes lifetimes = find_lifetimes(graph);
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      visit(graph.nodes[i]);
      frame_.release(lifetimes[i]);
    }
  }

  const SpecialGraph& result() const { return result_; }

 private:
  void describe(ValueId value) {
    if (frame_[value].isTensor()) {
      result_.graph.types[value] = Type::of(frame_[value].toTensor());
    } else {
      numbers_[value] = number(frame_[value]);
    }
  }

  /// The run must leave the weights as they are.
  void refuse_write_to_weight(const Node& node) const {
    for (const size_t position : written_arguments(node)) {
      if (!node.args[position].is_value()) continue;
      for (const auto& [value, weight] : result_.graph.weights) {
        if (!frame_[node.args[position].value].isAliasOf(weight.tensor)) continue;
        refuse(
            "{} changes {} on every call, which is training behaviour or state carried between "
            "rows. Save the model with dropcast.export",
            node.label(), weight.name);
      }
    }
  }

  bool reads_data(const Node& node) const {
    const auto varies = [&](ValueId value) { return varies_[value]; };
    const auto is_number = [&](ValueId value) { return frame_[value].isScalar(); };
    return std::ranges::any_of(shaping_inputs(result_.graph, node), varies) ||
           (std::ranges::any_of(node.outputs, is_number) &&
            std::ranges::any_of(content_inputs(node), varies));
  }

  void visit(Node node) {
    refuse_write_to_weight(node);
    frame_.step(node);
    substitute(node, numbers_);
    node.for_each_operand([](Operand& operand) {
      if (operand.constant.isTensor()) operand.constant = operand.constant.toTensor().item();
    });
    if (result_.reads_data.empty() && reads_data(node)) result_.reads_data = node.label();
    for (const ValueId value : node.outputs) {
      describe(value);
      result_.is_alias[value] = !node.args.empty() && node.args[0].is_value() &&
                                frame_[value].isAliasOf(frame_[node.args[0].value]);
    }
    if (std::ranges::all_of(node.outputs,
                            [&](ValueId value) { return numbers_.contains(value); }) &&
        !node.outputs.empty()) {
      return;
    }
    // A decomposed file restates a memory format in this way.
    if (node.is("as_strided") &&
        is_same_view(frame_[node.output()].toTensor(), frame_[node.args[0].value].toTensor())) {
      node = node.derive(aten_op("alias"), {node.args[0]}, node.outputs);
    }
    result_.graph.nodes.push_back(std::move(node));
  }

  Frame frame_;
  std::vector<bool> varies_;  ///< With the input or with a draw.
  std::map<ValueId, Operand> numbers_;
  SpecialGraph result_;
};

}  // namespace

Graph normalise(const Graph& graph) {
  return rewrite(graph, [](const Node& node, Graph& result) {
    if (node.is("_convolution")) {
      const OpPtr plain = aten_op("convolution");
      return replace(result, node, plain,
                     {node.args.begin(), node.args.begin() + std::ssize(plain->arg_names)});
    }
    if (node.is_any({"view", "_unsafe_view"}) && node.find_arg("size")) {
      return replace(result, node, aten_op("reshape"), node.args);
    }
    if (node.is("view_as")) return replace(result, node, aten_op("reshape_as"), node.args);
    if (!node.op->has_tag(at::Tag::inplace_view)) return false;
    const OpPtr pure = pure_variant(*node.op);
    if (!pure) refuse("{} resizes a tensor in place, which is not supported", node.label());
    return replace(result, node, pure, node.args);
  });
}

SpecialGraph specialise(const Graph& graph, const Tensors& examples) {
  return Specialiser(graph, examples).result();
}

}  // namespace dropcast
