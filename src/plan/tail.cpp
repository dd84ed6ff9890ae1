#include "plan/tail.h"

#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// Rows with fewer values than this are taken whole.
constexpr int64_t kLeastCutValues = 1 << 21;
constexpr int64_t kPartValues = 1 << 19;

/// Whether the value is the row's tokens in order, each with its numbers side by side.
bool has_token_lines(const Type& type, int64_t n_tokens) {
  return type.rows == Layout{} && type.rank() >= 2 && type.numel() == n_tokens * type.shape.back();
}

/// Whether the node does the same to each token of its first argument, and reads nothing else but
/// constants.
bool takes_each_token(const Graph& graph, const Node& node) {
  const Type& type = graph.type(node);
  const std::vector<ValueId> inputs = node.inputs();
  if (node.site || node.outputs.size() != 1 || !node.args[0].is_value()) return false;
  const auto is_same_for_all = [&](ValueId value) {
    const Type& own = graph.types[value];
    return graph.weights.contains(value) && (node.is("linear") || own.rank() == 0 ||
                                             (own.rank() <= 3 && own.numel() == own.shape.back()));
  };
  if (!std::all_of(inputs.begin() + 1, inputs.end(), is_same_for_all)) return false;
  if (node.is("linear")) return graph.type(node.args[1]).rank() == 2;
  return graph.type(node.args[0]).shape.back() == type.shape.back() &&
         (node.is("reshape") || family_of(node) == Family::kPointwise ||
          (node.is_any({"softmax", "log_softmax"}) && node.number_arg("dim") == type.rank() - 1));
}

}  // namespace

std::optional<CutGraph> cut_tail(const Graph& graph) {
  const Type& output = graph.types[graph.outputs[0]];
  if (graph.outputs.size() != 1 || output.rank() != 3 || !output.has_rows_first() ||
      output.numel() < kLeastCutValues || output.shape[1] == 1)
    return std::nullopt;
  const Parts parts{output.shape[1], std::max<int64_t>(kPartValues / output.shape[2], 1)};
  const Links links(graph);
  std::vector<const Node*> nodes;  // From the last one back.
  for (Operand value = Operand::of(graph.outputs[0]);
       nodes.empty() || !nodes.back()->is("linear");) {
    const Node* node = links.producer(value);
    if (node == nullptr || node->args.empty() ||
        !has_token_lines(graph.type(node->args[0]), parts.n_tokens) ||
        !takes_each_token(graph, *node))
      return std::nullopt;
    nodes.push_back(node);
    value = node->args[0];
  }
  const auto lines_like = [](const Type& type, int64_t n_tokens) {
    return Type{type.dtype, {1, n_tokens, type.shape.back()}, Layout{}};
  };
  const Operand hidden = nodes.back()->args[0];
  CutGraph cut{graph, graph.without_nodes(), parts};
  cut.body.outputs = {append_resized(cut.body, *nodes.back(), "reshape", hidden,
                                     lines_like(graph.type(hidden), parts.n_tokens))
                          .value};
  Operand value = Operand::of(cut.tail.new_value(lines_like(graph.type(hidden), parts.length)));
  cut.tail.inputs = {value.value};
  for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
    if ((*node)->is("reshape")) continue;
    Node step = **node;
    step.args[0] = value;
    if (step.is_any({"softmax", "log_softmax"})) step.arg("dim") = number(2);
    value = cut.tail.append(step, step.op, step.args, lines_like(graph.type(step), parts.length));
  }
  cut.tail.outputs = {value.value};
  return CutGraph{prune(cut.body), prune(cut.tail), parts};
}

}  // namespace dropcast
