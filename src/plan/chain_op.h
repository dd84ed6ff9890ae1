// A chain as a node, and the steps that other nodes come to.

#pragma once

#include "kernels/chain_steps.h"
#include "model/graph.h"

namespace dropcast {

/// `Chain::Step` with an operand.
struct PlannedStep {
  StepKind kind = StepKind::kLoad;
  Operand operand;
  double a = 0;
  double b = 0;
  double c = 0;
  Format format = Format::kFloat;
  bool is_shared = false;
  bool is_watched = false;
};
using PlannedSteps = std::vector<PlannedStep>;

/// The steps that make the node's result of `x`, if there are any. `x` is an argument that has the
/// result's shape. Constants for them are added to the graph.
std::optional<PlannedSteps> steps_of(Graph& graph, const Node& node, ValueId x);

/// A node that runs the steps on values like `type`, and defines what they store. A mask is its
/// site's. `axis` is as in `Chain`.
Node chain_node(const Node& origin, const Type& type, std::optional<int64_t> axis,
                const PlannedSteps& steps, std::vector<ValueId> outputs);

/// If the node is a chain of one step that `is_function`: its input, and that step as an argument.
std::optional<std::pair<Operand, Operand>> as_function(const Node& node);
/// The step of such an argument, or nothing for None.
std::optional<ChainStep> read_function(const c10::IValue& argument);

}  // namespace dropcast
