#include "plan/hoist.h"

#include "model/edit.h"

namespace dropcast {
namespace {

bool follows_tile(const Graph& graph, Node node) {
  bool follows = node.site && node.site->stream.layout;
  node.for_each_operand([&](const Operand& operand) { follows |= operand.extent.has_value(); });
  return follows || std::ranges::any_of(node.outputs, [&](ValueId value) {
           const Type& type = graph.types[value];
           return !type.is_tensor() || type.rows || !type.lengths.empty();
         });
}

}  // namespace

Graph hoist_drawn_weights(Graph& sampled) {
  const std::vector<bool> stays =
      find_dependents(sampled, sampled.inputs, std::bind_front(follows_tile, std::cref(sampled)));
  Graph drawn = sampled.without_nodes();
  drawn.inputs.clear();
  drawn.outputs.clear();
  Graph rest = sampled.without_nodes();
  for (const Node& node : sampled.nodes)
    (stays[node.output()] ? rest : drawn).nodes.push_back(node);
  const Links links(rest);
  for (const Node& node : drawn.nodes) {
    for (const ValueId value : node.outputs) {
      if (!links.is_used(value)) continue;
      drawn.outputs.push_back(value);
      rest.inputs.push_back(value);
    }
  }
  sampled = prune(rest);
  return prune(drawn);
}

}  // namespace dropcast
