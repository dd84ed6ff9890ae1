#include "tasks/output_kind.h"

#include <algorithm>

#include "plan/compare.h"
#include "plan/edit.h"

namespace dropcast {
namespace {

using enum OutputKind;

bool is_one_of(const std::string& name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

bool contains_any(const std::string& name, std::initializer_list<std::string_view> parts) {
  return std::ranges::any_of(parts,
                             [&](auto part) { return name.find(part) != std::string::npos; });
}

/// Moving, averaging and clamping leave probabilities as probabilities.
bool keeps_kind(const std::string& name) {
  return is_one_of(name, {"reshape",   "permute", "transpose", "t",          "movedim", "squeeze",
                          "unsqueeze", "flatten", "unflatten", "contiguous", "to",      "_to_copy",
                          "type_as",   "select",  "slice",     "narrow",     "index",   "expand",
                          "flip",      "mean",    "clamp",     "clamp_min",  "clip",    "cat",
                          "stack",     "split",   "chunk",     "unbind"}) ||
         contains_any(name, {"upsample", "avg_pool", "undo_"});
}

OutputReading read_node(const Node& node, const std::vector<OutputReading>& inputs) {
  const std::string name =
      node.op->name.starts_with("dropcast::by_group_")
          ? node.op->name.substr(std::string_view("dropcast::by_group_").size())
          : node.op->name;
  const auto unknown = [&] { return OutputReading{kUnknown, false, node.label()}; };
  if (contains_any(name, {"log_softmax"})) return {kLogProbabilities, false, {}};
  if (contains_any(name, {"log_sigmoid"})) return {kLogProbabilities, true, {}};
  if (contains_any(name, {"softmax"})) return {kProbabilities, false, {}};
  if (is_one_of(name, {"sigmoid", "special_expit"})) return {kProbabilities, true, {}};
  const bool is_layer = is_one_of(name, {"linear", "addmm", "mm", "bmm", "matmul", "einsum"}) ||
                        contains_any(name, {"conv", "_norm"});
  if (inputs.empty() || is_layer) return {};
  const OutputReading& first = inputs[0];
  if (name == "exp") {
    return first.kind == kLogProbabilities ? OutputReading{kProbabilities, first.is_sigmoid, {}}
                                           : unknown();
  }
  if (name == "log" && first.kind == kProbabilities)
    return {kLogProbabilities, first.is_sigmoid, {}};
  const auto is_like_first = [&](const OutputReading& other) { return other.kind == first.kind; };
  if (!std::ranges::all_of(inputs, is_like_first)) return unknown();
  const bool adds_epsilon = name == "add" && node.args.size() > 1 && node.args[1].number() &&
                            std::abs(*node.args[1].number()) <= 1e-5;
  const bool is_open = first.kind == kProbabilities || first.kind == kLogProbabilities;
  return !is_open || keeps_kind(name) || adds_epsilon ? first : unknown();
}

}  // namespace

OutputReading read_output_kind(const Graph& graph) {
  const std::vector<bool> from_input = find_dependents(graph, graph.inputs);
  std::vector<OutputReading> readings(graph.n_values);
  for (const Node& node : graph.nodes) {
    std::vector<OutputReading> inputs;
    for (const ValueId value : content_inputs(node)) {
      if (from_input[value] && (inputs.empty() || !contains_any(node.op->name, {"index", "undo_"})))
        inputs.push_back(readings[value]);
    }
    for (const ValueId value : node.outputs) readings[value] = read_node(node, inputs);
  }
  return readings[graph.outputs.at(0)];
}

}  // namespace dropcast
