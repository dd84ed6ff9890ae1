#include "axes/lift.h"

#include <algorithm>
#include <set>

#include "axes/lifter.h"
#include "model/edit.h"

namespace dropcast {
namespace {

/// The node at `position`, and those that feed it with values that the input has no part in.
std::set<size_t> find_feeders(const Graph& graph, size_t position) {
  const std::vector<bool> from_input = find_dependents(graph, graph.inputs);
  std::vector<bool> is_needed(graph.n_values());
  std::set<size_t> feeders;
  for (size_t i = position + 1; i-- > 0;) {
    const Node& node = graph.nodes[i];
    if (i != position &&
        std::ranges::none_of(node.outputs, [&](ValueId value) { return is_needed[value]; }))
      continue;
    feeders.insert(i);
    for (const ValueId value : node.inputs()) is_needed[value] = !from_input[value];
  }
  return feeders;
}

/// Other choices for the feeders of the node that is to blame: one changed, or all in the same way.
std::vector<Choices> list_trials(const Graph& graph, const Lifter& lifter, const Choices& choices) {
  std::vector<Choices> trials;
  Choices none = choices;
  Choices all = choices;
  for (const size_t position : find_feeders(graph, lifter.result().verdict.position)) {
    const auto found = lifter.options().find(position);
    if (found == lifter.options().end() || found->second.size() < 2) continue;
    for (const std::optional<Layout>& option : found->second) {
      trials.push_back(choices);
      trials.back()[position] = option;
      if (!option) none[position] = option;
    }
    if (graph.nodes[position].site) all[position] = found->second[found->second[0] ? 0 : 1];
  }
  if (!trials.empty()) trials.insert(trials.end(), {none, all});
  return trials;
}

}  // namespace

SiteShapes site_shapes(const Graph& graph) {
  SiteShapes shapes;
  for (const Node& node : graph.nodes) {
    if (node.site) shapes[node.site->stream.site] = graph.type(node).shape;
  }
  return shapes;
}

// Any choices under which the rows are separate are right: they give each row the same
// distribution.
LiftedGraph lift_rows(const Graph& graph, int64_t n_rows, const SiteShapes& other_batch,
                      at::Device device) {
  Choices choices;
  for (;;) {
    const Lifter lifter(graph, n_rows, other_batch, choices, device);
    const Verdict verdict = lifter.result().verdict;
    if (verdict.kind == Verdict::kSeparate) return lifter.result();
    const std::vector<Choices> trials = list_trials(graph, lifter, choices);
    const auto better = std::ranges::find_if(trials, [&](const Choices& trial) {
      const Verdict other = Lifter(graph, n_rows, other_batch, trial, device).result().verdict;
      return other.kind == Verdict::kSeparate || other.position > verdict.position;
    });
    if (better == trials.end()) return lifter.result();
    choices = *better;
  }
}

}  // namespace dropcast
