#include "plan/simplify.h"

#include <algorithm>

#include "model/frame.h"
#include "model/size_ops.h"
#include "plan/edit.h"
#include "plan/site.h"

namespace dropcast {
namespace {

/// The argument that the node hands on as it is, or null.
const Operand* unchanged_argument(const Node& node, const Facts& facts) {
  if (!node.is_any({"alias", "detach", "clone", "lift_fresh_copy", "lift_fresh", "copy", "to",
                    "_to_copy", "type_as"})) {
    return nullptr;
  }
  const Operand& source = node.args[node.is("copy") ? 1 : 0];
  const Fact& from = facts[source.value];
  const Fact& to = facts[node.output()];
  const bool is_same = from.is_tensor && from.shape == to.shape && from.dtype == to.dtype &&
                       from.layout == to.layout && from.grows == to.grows;
  return is_same ? &source : nullptr;
}

Graph drop_idle_nodes(const Graph& graph, const Facts& facts, bool keeps_sizes) {
  std::map<ValueId, Operand> replacements;
  Graph simple = rewrite(graph, [&](Node node, Graph& result) {
    substitute(node, replacements);
    const Fact& fact = facts[node.output()];
    const bool is_number = !keeps_sizes && node.outputs.size() == 1 && !fact.is_tensor;
    if (const Operand* source = unchanged_argument(node, facts)) {
      replacements[node.output()] = *source;
    } else if (is_number && !fact.constant.isNone()) {
      replacements[node.output()] = number(fact.constant);
    } else if (is_number && fact.per_row) {
      replace(result, node, batch_size_op(*fact.per_row), {});
    } else {
      result.nodes.push_back(node);
    }
    return true;
  });
  for (ValueId& output : simple.outputs) {
    if (replacements.contains(output)) output = replacements[output].value;
  }
  return prune(simple);
}

Graph fold_constants(const Graph& graph, const Facts& facts, at::Device device) {
  Frame frame(graph, Tensors(graph.inputs.size()), {device, facts.n_rows});
  return prune(rewrite(graph, [&](const Node& node, Graph& result) {
    const auto is_weight = [&](ValueId value) { return result.weights.contains(value); };
    const auto is_fixed = [&](ValueId value) {
      return facts[value].is_tensor && !facts[value].grows;
    };
    if (is_site(node) || !std::ranges::all_of(node.inputs(), is_weight) ||
        !std::ranges::all_of(node.outputs, is_fixed)) {
      return false;
    }
    frame.step(node);
    for (const ValueId value : node.outputs) {
      result.weights[value] = {node.name, frame[value].toTensor()};
    }
    return true;
  }));
}

}  // namespace

Graph simplify(const Graph& graph, const Facts& facts, at::Device device, bool keeps_sizes) {
  return fold_constants(drop_idle_nodes(graph, facts, keeps_sizes), facts, device);
}

}  // namespace dropcast
