#pragma once

#include <vector>

#include "model/graph.h"

namespace dropcast {

/// For each node, the values that nothing reads after it.
using Lifetimes = std::vector<std::vector<ValueId>>;
Lifetimes find_lifetimes(const Graph& graph);

/// The values of one run of a graph.
class Frame {
 public:
  Frame(const Graph& graph, const Tensors& inputs, Tile tile);

  c10::IValue& operator[](ValueId value) { return values_.at(value); }
  const c10::IValue& operator[](ValueId value) const { return values_.at(value); }

  /// Runs the node. The `last_uses` are let go first, so that an op may reuse their memory.
  /// Errors name the node.
  void step(const Node& node, const std::vector<ValueId>& last_uses = {});
  void release(const std::vector<ValueId>& values);

 private:
  c10::IValue evaluate(const Operand& operand) const;

  std::vector<c10::IValue> values_;
  Tile tile_;
};

/// A graph that is ready to run, from any number of threads at once.
class Program {
 public:
  Program() = default;
  explicit Program(Graph graph);

  const Graph& graph() const { return graph_; }

  Tensors run(const Tensors& inputs, const Tile& tile) const;

 private:
  Graph graph_;
  Lifetimes lifetimes_;
};

}  // namespace dropcast
