#include "plan/cost.h"

#include <algorithm>

#include "model/frame.h"
#include "model/traits.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

double node_flops(const Graph& graph, const Node& node) {
  const auto n_results = static_cast<double>(graph.type(node).numel());
  const auto arg = [&](size_t position) -> const Type& { return graph.type(node.args[position]); };
  const auto size = [](const Type& type, int from_last) {
    return type.rank() < from_last ? 1.0 : static_cast<double>(type.shape.end()[-from_last]);
  };
  if (n_results == 0 || is_view(node) || node.is("dropcast::repeat")) return 0;
  if (node.is_any({"linear", "matmul"})) return 2 * n_results * size(arg(0), 1);
  if (node.find_arg("is_causal")) return 4 * n_results * size(arg(1), 2);
  if (node.is("convolution")) {
    const double n_outer =
        node.number_arg("transposed") == 1 ? static_cast<double>(arg(0).numel()) : n_results;
    return 2 * n_outer *
           static_cast<double>(
               c10::multiply_integers(arg(1).shape.begin() + 1, arg(1).shape.end()));
  }
  if (family_of(node) != Family::kRecurrent) return n_results;
  double n_weights = 0;
  for (const Operand& weight : node.arg("params").items)
    n_weights += static_cast<double>(graph.type(weight).numel());
  return 2 * n_weights * n_results / size(graph.type(node), 1);
}

}  // namespace

Cost estimate_cost(const Graph& graph) {
  Cost cost;
  std::vector<int64_t> n_bytes = collect(graph.types, &Type::n_bytes);
  for (const auto& entry : graph.weights)
    cost.weight_bytes += std::exchange(n_bytes[entry.first], 0);
  for (const ValueId input : graph.inputs) {
    if (!graph.types[input].rows) cost.weight_bytes += std::exchange(n_bytes[input], 0);
  }
  // A value without rows, such as a weight with its noise, is made once for a tile.
  for (const Node& node : graph.nodes) {
    for (const ValueId value : node.outputs) {
      if (!graph.types[value].rows) cost.weight_bytes += std::exchange(n_bytes[value], 0);
    }
  }
  // All samples of a tile share what it gets from the shared part.
  if (std::ranges::any_of(graph.nodes, [](const Node& node) { return node.site.has_value(); })) {
    for (const ValueId input : graph.inputs) n_bytes[input] = 0;
  }
  int64_t live_bytes = 0;
  for (const ValueId input : graph.inputs) live_bytes += n_bytes[input];
  const Lifetimes lifetimes = find_lifetimes(graph);
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.type(graph.nodes[i]).rows) cost.flops += node_flops(graph, graph.nodes[i]);
    for (const ValueId value : graph.nodes[i].outputs) live_bytes += n_bytes[value];
    cost.peak_bytes = std::max(cost.peak_bytes, live_bytes);
    for (const ValueId value : lifetimes[i]) live_bytes -= n_bytes[value];
  }
  cost.output_bytes = live_bytes;
  cost.peak_bytes = std::max(cost.peak_bytes, live_bytes);
  return cost;
}

std::pair<double, double> count_flops(const Graph& graph, int64_t n_rows) {
  const std::vector<bool> is_sampled = find_sampled(graph);
  std::pair<double, double> flops;
  for (const Node& node : graph.nodes)
    (is_sampled[node.output()] ? flops.second : flops.first) +=
        node_flops(graph, node) / static_cast<double>(n_rows);
  return flops;
}

}  // namespace dropcast
