// Linear layers on one value, as attention's queries, keys and values are, become one product.

#include "gpu/format.h"
#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph merge_linears(const Graph& graph, const PlanRequest& request) {
  if (!request.kernels.has(Kernel::kChains)) return graph;
  const Links links(graph);
  const std::vector<bool> is_last = find_last_layers(graph, request);
  // Each one's part of the result must start at a whole vector.
  const auto can_merge = [&](const Node* node) {
    return node->is("linear") && !node->autocast && !is_last[node->output()] &&
           constant_weights(graph, *node) && graph.type(*node).shape.back() % kVector == 0;
  };
  std::map<const Node*, std::pair<Operand, int64_t>> parts;  // The product, and the first column.
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!can_merge(&node)) return false;
    const int64_t last = graph.type(node).rank() - 1;
    if (!parts.contains(&node)) {
      std::vector<const Node*> layers = links.users(node.args[0].value);
      std::erase_if(layers, [&](const Node* user) {
        return !can_merge(user) || user->args[0].value != node.args[0].value;
      });
      if (layers.size() < 2) return false;
      const auto weights =
          collect(layers, [&](const Node* layer) { return *constant_weights(graph, *layer); });
      const at::Tensor biases =
          at::cat(collect(weights, [](const auto& both) { return both.second; }));
      const at::Tensor matrices =
          at::cat(collect(weights, [](const auto& both) { return both.first; }));
      Type type = graph.type(node);
      type.shape[last] = biases.numel();
      const Operand product =
          result.append(node, node.op,
                        {node.args[0], add_weight_of(result, node, "merged", matrices),
                         add_weight_of(result, node, "biases", biases)},
                        type);
      for (int64_t first = 0; const Node* layer : layers) {
        parts[layer] = {product, first};
        first += graph.type(*layer).shape[last];
      }
    }
    const auto [product, first] = parts.at(&node);
    return replace(
        result, node, aten_op("slice.Tensor"),
        {product, number(last), number(first), number(first + graph.type(node).shape[last])});
  });
}

}  // namespace dropcast
