#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/op.h"

namespace dropcast {

/// Names a value: an input, a weight or one result of a node. Each is assigned once.
using ValueId = int;
constexpr ValueId kNoValue = -1;

/// A node's argument: a value, a list of operands, or else a constant.
struct Operand {
  c10::IValue constant;
  ValueId value = kNoValue;
  std::vector<Operand> items;
  c10::TypePtr item_type;  ///< Set for a list, and only then.

  static Operand of(ValueId value) { return {{}, value, {}, nullptr}; }
  static Operand literal(c10::IValue constant) { return {std::move(constant), kNoValue, {}, {}}; }
  static Operand list(c10::TypePtr item_type, std::vector<Operand> items) {
    return {{}, kNoValue, std::move(items), std::move(item_type)};
  }

  bool is_value() const { return value != kNoValue; }
  bool is_list() const { return item_type != nullptr; }
  bool is_none() const { return !is_value() && !is_list() && constant.isNone(); }
  /// The constant, if it is a number or a flag.
  std::optional<double> number() const;
  /// The items, if this is a list of constant integers.
  std::optional<Shape> integers() const;
};

/// A module that was running when a node was recorded.
struct Scope {
  std::string path;  ///< As `named_modules()` gives it.
  std::string type;  ///< The class, without its package.
  bool operator==(const Scope&) const = default;
};

struct Node {
  OpPtr op;
  std::vector<Operand> args;     ///< For an ATen op, all that its schema lists.
  std::vector<ValueId> outputs;  ///< A list of tensors counts as one output per tensor.
  std::string name;
  std::vector<Scope> scopes;  ///< Outermost first, without the model itself.
  /// If the file has them, the lines of Python that were running, the model's own first.
  std::vector<std::string> source_lines;

  bool is(std::string_view op_name) const { return op->name == op_name; }
  bool is_any(std::initializer_list<std::string_view> op_names) const;
  /// The position of the schema's argument of that name, if there is one.
  std::optional<size_t> find_arg(std::string_view arg_name) const;
  const Operand& arg(std::string_view arg_name) const;
  Operand& arg(std::string_view arg_name);
  ValueId output() const { return outputs.at(0); }
  /// The values among the arguments, those in lists included.
  std::vector<ValueId> inputs() const;
  /// Applies `change` to each operand that is not a list, those in lists included.
  void for_each_operand(const std::function<void(Operand&)>& change);
  /// For messages: "mean (aten::mean, in module encoder.pool)".
  std::string label() const;
  /// A node that stands in for this one, under the same name and scopes.
  Node derive(OpPtr new_op, std::vector<Operand> new_args, std::vector<ValueId> new_outputs) const;
};

struct Weight {
  std::string name;
  at::Tensor tensor;
};

/// Calls in execution order. Passes take a graph and return another; copies share their tensors.
struct Graph {
  std::vector<ValueId> inputs;
  std::vector<ValueId> outputs;
  std::map<ValueId, Weight> weights;
  std::vector<Node> nodes;
  int n_values = 0;

  ValueId new_value() { return n_values++; }
  /// Appends a node with one new result, named after `origin`.
  Operand append(const Node& origin, OpPtr op, std::vector<Operand> args);
};

/// The arguments of an ATen op: `given` first, then the schema's defaults.
std::vector<Operand> with_defaults(const Op& op, std::vector<Operand> given);

/// `constant` as an operand. A list becomes a list of operands, so that passes can edit its items.
Operand to_operand(const c10::IValue& constant);

/// One line per node: "%3 = linear(%0, fc.weight, fc.bias)".
std::string to_text(const Graph& graph);

}  // namespace dropcast
