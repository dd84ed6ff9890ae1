// Convolutions over lines take in the activation and the next such layer, where nothing else reads
// what lies between.

#include "model/edit.h"
#include "plan/chain_op.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph stack_lines(const Graph& graph, const PlanRequest& /*request*/) {
  const Links links(graph);
  std::map<ValueId, Node> stacks;  // By their results. Pruning drops those that have grown since.
  return rewrite(graph, [&](const Node& node, Graph& result) {
    const auto function = as_function(node);
    const bool is_layer = node.is("dropcast::convolve_lines");
    if (!function && !is_layer) return false;
    const ValueId input = (function ? function->first : node.args[0]).value;
    const bool follows = stacks.contains(input) && links.only_user(input) == &node;
    // A layer's last argument is its activation.
    if (function && !(follows && stacks.at(input).args.back().is_none())) return false;
    Node stack = follows ? stacks.at(input) : node;
    stack.outputs = node.outputs;
    if (function) {
      stack.args.back() = function->second;
    } else if (follows) {
      stack.args.insert(stack.args.end(), node.args.begin() + 1, node.args.end());
    }
    result.nodes.push_back(stack);
    stacks.emplace(node.output(), stack);
    return true;
  });
}

}  // namespace dropcast
