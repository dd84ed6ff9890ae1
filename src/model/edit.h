#pragma once

// What the graph passes share.

#include <functional>
#include <map>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// Who makes and who reads each value. It points into the graph, which must outlive it.
class Links {
 public:
  explicit Links(const Graph& graph);

  /// Null for a constant, an input or a weight.
  const Node* producer(const Operand& operand) const;
  /// The producer, if it calls one of these ops.
  const Node* producer(const Operand& operand, std::initializer_list<std::string_view> ops) const;
  const std::vector<const Node*>& users(ValueId value) const { return users_.at(value); }
  /// The one node that reads the value, if there is no other and it is not an output of the graph.
  const Node* only_user(ValueId value) const;
  const Node* only_user(ValueId value, std::initializer_list<std::string_view> ops) const;
  bool is_used(ValueId value) const { return is_output_.at(value) || !users(value).empty(); }

 private:
  std::vector<const Node*> producers_;
  std::vector<std::vector<const Node*>> users_;
  std::vector<bool> is_output_;
};

/// Appends what stands in for `node` to `result` and returns true, or returns false to keep it.
using Rule = std::function<bool(const Node& node, Graph& result)>;
Graph rewrite(const Graph& graph, const Rule& rule);

/// Appends a node that defines the outputs of `origin`. Returns true, for a `Rule` to return.
bool replace(Graph& graph, const Node& origin, OpPtr op, std::vector<Operand> args);

/// Makes the node read other operands in place of some values.
void substitute(Node& node, const std::map<ValueId, Operand>& replacements);

/// Drops the nodes and weights that no output needs. Writes are kept, with what they need.
Graph prune(const Graph& graph);

/// The same graph with its values numbered from 0 in the order of their first use.
Graph renumber(const Graph& graph);

/// A graph of that one node, whose inputs stand for `node.inputs()`.
Graph graph_of(const Graph& outer, const Node& node);

/// Marks the values that any of `sources`, or any node that `is_source`, flows into.
std::vector<bool> find_dependents(const Graph& graph, const std::vector<ValueId>& sources,
                                  const std::function<bool(const Node&)>& is_source = {});

/// The positions of the arguments that the node writes to.
std::vector<size_t> written_arguments(const Node& node);

/// The weight, or an undefined tensor if the operand is anything else.
at::Tensor weight_of(const Graph& graph, const Operand& operand);
/// A number, or the content of a weight without axes.
std::optional<double> number_of(const Graph& graph, const Operand& operand);
Operand add_weight(Graph& graph, std::string name, at::Tensor tensor);

/// A constant axis, which may count from the end, in a value of that rank.
int64_t axis_of(const Operand& operand, int64_t rank);

/// The type's shape as an argument, which follows the tile where the type has rows or a length.
Operand sizes_of(const Type& type, int64_t full_length = 0);

/// `value` as `type`, through "reshape" or "expand" unless it has that type already.
Operand append_resized(Graph& graph, const Node& origin, const std::string& op,
                       const Operand& value, const Type& type);

inline Operand tensor_list(std::vector<Operand> items) {
  return Operand::list(c10::TensorType::get(), std::move(items));
}
inline Operand number(c10::IValue value) { return Operand::literal(std::move(value)); }

}  // namespace dropcast
