#include "tasks/output_kind.h"

#include <algorithm>

#include "model/edit.h"
#include "model/frame.h"
#include "model/traits.h"

namespace dropcast {
namespace {

using enum OutputKind;

/// Moving, averaging and clamping leave probabilities as probabilities.
bool keeps_kind(const Node& node) {
  return is_view(node) ||
         node.is_any({"to", "index", "flip", "mean", "clamp", "clamp_min", "clip", "cat",
                      "dropcast::undo"}) ||
         (family_of(node) == Family::kResample &&
          node.op->name.find("max_pool") == std::string::npos);
}

OutputReading read_node(const Node& node, const std::vector<OutputReading>& inputs) {
  if (node.is("dropcast::by_row")) return read_node(node.body->graph().nodes[0], inputs);
  const auto unknown = [&] { return OutputReading{kUnknown, false, node.label()}; };
  if (node.is_any({"log_softmax", "special_log_softmax"})) return {kLogProbabilities, false, {}};
  if (node.is("log_sigmoid")) return {kLogProbabilities, true, {}};
  if (node.is_any({"softmax", "_safe_softmax", "special_softmax"}))
    return {kProbabilities, false, {}};
  if (node.is_any({"sigmoid", "special_expit"})) return {kProbabilities, true, {}};
  const bool is_layer = family_of(node) == Family::kProduct || family_of(node) == Family::kNorm;
  if (inputs.empty() || is_layer) return {};
  const OutputReading& first = inputs[0];
  if (node.is("exp")) {
    return first.kind == kLogProbabilities ? OutputReading{kProbabilities, first.is_sigmoid, {}}
                                           : unknown();
  }
  if (node.is("log") && first.kind == kProbabilities)
    return {kLogProbabilities, first.is_sigmoid, {}};
  const auto is_like_first = [&](const OutputReading& other) { return other.kind == first.kind; };
  if (!std::ranges::all_of(inputs, is_like_first)) return unknown();
  const bool adds_epsilon = node.is("add") && node.args.size() > 1 && node.args[1].number() &&
                            std::abs(*node.args[1].number()) <= 1e-5;
  const bool is_open = first.kind == kProbabilities || first.kind == kLogProbabilities;
  return !is_open || keeps_kind(node) || adds_epsilon ? first : unknown();
}

}  // namespace

OutputReading read_output_kind(const Graph& graph) {
  const std::vector<bool> from_input = find_dependents(graph, graph.inputs);
  std::vector<OutputReading> readings(graph.n_values());
  for (const Node& node : graph.nodes) {
    std::vector<OutputReading> inputs;
    for (const ValueId value : content_inputs(node)) {
      if (from_input[value] && (inputs.empty() || !node.is_any({"index", "dropcast::undo"})))
        inputs.push_back(readings[value]);
    }
    for (const ValueId value : node.outputs) readings[value] = read_node(node, inputs);
  }
  return readings[graph.outputs.at(0)];
}

}  // namespace dropcast
