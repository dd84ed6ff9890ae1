#pragma once

#include <deque>
#include <functional>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "model/op.h"
#include "model/site.h"
#include "model/type.h"

namespace dropcast {

/// Names a value: an input, a weight or one result of a node. Each is assigned once.
using ValueId = int;
constexpr ValueId kNoValue = -1;

/// A size that follows the tile: `factor`, times the batch size and the length if it has them.
struct Extent {
  int64_t factor = 1;
  bool has_rows = false;
  bool has_length = false;
};

/// A node's argument: a value, a list of operands, an extent, or else a constant.
struct Operand {
  c10::IValue constant;
  ValueId value = kNoValue;
  std::vector<Operand> items;
  c10::TypePtr item_type;  ///< Set for a list, and only then.
  std::optional<Extent> extent;

  static Operand of(ValueId value) { return {{}, value, {}, nullptr}; }
  static Operand of(Extent extent);
  static Operand literal(c10::IValue constant) { return {std::move(constant), kNoValue, {}, {}}; }
  static Operand list(c10::TypePtr item_type, std::vector<Operand> items) {
    return {{}, kNoValue, std::move(items), std::move(item_type)};
  }

  bool is_value() const { return value != kNoValue; }
  bool is_list() const { return item_type != nullptr; }
  bool is_none() const { return !is_value() && !is_list() && !extent && constant.isNone(); }
  /// The constant, if it is a number or a flag.
  std::optional<double> number() const;
  /// The items, if this is a list of constant integers.
  std::optional<Shape> integers() const;
};

/// A module that was running when a node was recorded.
struct Scope {
  std::string path;  ///< As `named_modules()` gives it.
  std::string type;  ///< The class, without its package.
  std::string call;  ///< Tells the module's calls apart.
  bool operator==(const Scope&) const = default;
};

class Program;

struct Node {
  OpPtr op;
  std::vector<Operand> args;     ///< For an ATen op, all that its schema lists.
  std::vector<ValueId> outputs;  ///< A list of tensors counts as one output per tensor.
  std::string name;
  std::vector<Scope> scopes;               ///< Outermost first, without the model itself.
  std::optional<at::ScalarType> autocast;  ///< The dtype of the `torch.autocast` block around it.
  std::optional<Site> site;                ///< For an op that draws.
  std::shared_ptr<const Program> body;     ///< For an op that runs a graph.
  /// For attention: the recorded source line is the whole call, and passes no rate.
  bool is_written_without_rate = false;

  bool is(std::string_view op_name) const { return op->name == op_name; }
  bool is_any(std::initializer_list<std::string_view> op_names) const;
  /// The position of the op's argument of that name, if there is one.
  std::optional<size_t> find_arg(std::string_view arg_name) const;
  const Operand& arg(std::string_view arg_name) const;
  Operand& arg(std::string_view arg_name);
  /// The argument of that name, if there is one and it is a number or a flag.
  std::optional<double> number_arg(std::string_view arg_name) const;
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
  /// One for each value. A reference to one stays valid while others are added.
  std::deque<Type> types;
  int64_t full_length = 0;  ///< Of the rows before trimming, if any type has a length.

  int n_values() const { return static_cast<int>(types.size()); }
  ValueId new_value(Type type = {});
  /// Empty for an operand that is no value.
  const Type& type(const Operand& operand) const;
  const Type& type(const Node& node) const { return types.at(node.output()); }
  Graph without_nodes() const { return {inputs, outputs, weights, {}, types, full_length}; }
  /// Appends a node with one new result, named after `origin`.
  Operand append(const Node& origin, OpPtr op, std::vector<Operand> args, Type type = {});
};

/// The arguments of an ATen op: `given` first, then the schema's defaults.
std::vector<Operand> with_defaults(const Op& op, std::vector<Operand> given);

/// `constant` as an operand. A list becomes a list of operands, so that passes can edit its items.
Operand to_operand(const c10::IValue& constant);

}  // namespace dropcast
