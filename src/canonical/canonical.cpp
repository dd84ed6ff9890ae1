#include "canonical/canonical.h"

#include <algorithm>
#include <unordered_map>

#include "canonical/forms.h"
#include "canonical/views.h"
#include "model/edit.h"
#include "model/frame.h"
#include "model/graph_text.h"

namespace dropcast {
namespace {

/// Gives a node's results as other operands, or none to keep the node.
using Form = std::function<std::vector<Operand>(Graph&, const Node&)>;

Graph reform(const Graph& graph, const Form& form) {
  std::map<ValueId, Operand> replacements;
  Graph result = graph.without_nodes();
  for (Node node : graph.nodes) {
    substitute(node, replacements);
    const std::vector<Operand> results = form(result, node);
    if (results.empty()) result.nodes.push_back(node);
    for (size_t i = 0; i < results.size(); ++i) replacements[node.outputs[i]] = results[i];
  }
  for (ValueId& output : result.outputs) {
    if (replacements.contains(output)) output = replacements[output].value;
  }
  return prune(result);
}

std::vector<Operand> results_of(const Node& node) {
  return collect(node.outputs, [](ValueId value) { return Operand::of(value); });
}

/// A reshape of a reshape, or a permutation of a permutation, is one.
std::vector<Operand> merge_views(Graph& graph, const Node& node, const Node* before) {
  if (before == nullptr || before->op->name != node.op->name) return {};
  if (node.is("reshape"))
    return {append_reshape(graph, node, before->args[0], graph.type(node).shape)};
  const Shape first = *before->args[1].integers();
  return {
      append_permute(graph, node, before->args[0],
                     collect(*node.args[1].integers(), [&](int64_t axis) { return first[axis]; }))};
}

Graph merge_views(const Graph& graph) {
  std::map<ValueId, Node> views;
  return reform(graph, [&](Graph& result, const Node& node) -> std::vector<Operand> {
    if (!node.is_any({"reshape", "permute"})) return {};
    const auto before = views.find(node.args[0].value);
    const size_t n_nodes = result.nodes.size();
    std::vector<Operand> merged =
        merge_views(result, node, before == views.end() ? nullptr : &before->second);
    if (merged.empty()) views[node.output()] = node;
    if (result.nodes.size() > n_nodes) views[merged[0].value] = result.nodes.back();
    return merged;
  });
}

Graph merge_repeats(const Graph& graph) {
  std::unordered_map<std::string, std::vector<Operand>> seen;
  return reform(graph, [&](Graph& result, const Node& node) -> std::vector<Operand> {
    if (node.site || node.body || !node.op->handle) return {};
    const std::string key =
        fmt::format("{} {} {} {}", call_text(node), node.op->handle->schema().overload_name(),
                    node.outputs.size(), to_text(result.type(node), 0));
    const auto [found, is_new] = seen.try_emplace(key, results_of(node));
    return is_new ? std::vector<Operand>() : found->second;
  });
}

}  // namespace

bool fold_constant(Graph& graph, const Node& node, at::Device device) {
  const std::vector<ValueId> inputs = node.inputs();
  const auto is_weight = [&](ValueId value) { return graph.weights.contains(value); };
  if (node.site || !std::ranges::all_of(inputs, is_weight)) return false;
  const Tensors results =
      Program(graph_of(graph, node))
          .run(collect(inputs, [&](ValueId value) { return graph.weights[value].tensor; }),
               {device});
  for (size_t i = 0; i < results.size(); ++i) {
    if (!results[i].defined()) continue;
    graph.weights[node.outputs[i]] = {inputs.empty() ? "constant" : graph.weights[inputs[0]].name,
                                      results[i]};
  }
  return true;
}

std::optional<int64_t> counting_axis(const at::Tensor& indices, int64_t size) {
  if (!indices.defined() || !at::isIntegralType(indices.scalar_type(), false)) return std::nullopt;
  for (int64_t axis = 0; axis < indices.dim(); ++axis) {
    if (indices.size(axis) == size &&
        (indices.movedim(axis, -1) == at::arange(size, indices.options())).all().item<bool>()) {
      return axis;
    }
  }
  return std::nullopt;
}

Graph canonicalise(const Graph& given, at::Device device) {
  const auto fold = [device](Graph& graph, const Node& node) {
    return fold_constant(graph, node, device) ? results_of(node) : std::vector<Operand>();
  };
  const Links links(given);
  Graph graph = reform(given, [&](Graph& result, const Node& node) {
    const bool needs_first_only = std::none_of(node.outputs.begin() + 1, node.outputs.end(),
                                               [&](ValueId value) { return links.is_used(value); });
    std::vector<Operand> results = append_rearrangement(result, node);
    const auto first =
        results.empty() && needs_first_only ? append_plain_form(result, node) : std::nullopt;
    return first ? std::vector{*first} : results;
  });
  // These forms depend on which operands are constants.
  graph = reform(reform(graph, fold), [](Graph& result, const Node& node) {
    const auto form =
        node.outputs.size() == 1 ? append_form_with_constants(result, node) : std::nullopt;
    return form ? std::vector{*form} : std::vector<Operand>();
  });
  return merge_repeats(merge_views(reform(graph, fold)));
}

}  // namespace dropcast
