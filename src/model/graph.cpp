#include "model/graph.h"

#include <algorithm>

#include "support/errors.h"

namespace dropcast {
namespace {

template <typename OperandType, typename Visit>
void visit_leaves(OperandType& operand, const Visit& visit) {
  if (!operand.is_list()) visit(operand);
  for (auto& item : operand.items) visit_leaves(item, visit);
}

}  // namespace

Operand Operand::of(Extent extent) {
  if (!extent.has_rows && !extent.has_length) return literal(extent.factor);
  return {{}, kNoValue, {}, nullptr, extent};
}

std::optional<double> Operand::number() const {
  if (constant.isScalar() && !constant.isComplexDouble()) return constant.toScalar().toDouble();
  return std::nullopt;
}

std::optional<Shape> Operand::integers() const {
  if (!is_list()) return std::nullopt;
  Shape result;
  for (const Operand& item : items) {
    if (!item.constant.isInt()) return std::nullopt;
    result.push_back(item.constant.toInt());
  }
  return result;
}

bool Node::is_any(std::initializer_list<std::string_view> op_names) const {
  return std::ranges::find(op_names, op->name) != op_names.end();
}

std::optional<size_t> Node::find_arg(std::string_view arg_name) const {
  const auto found = std::ranges::find(op->arg_names, arg_name);
  if (found == op->arg_names.end()) return std::nullopt;
  return found - op->arg_names.begin();
}

const Operand& Node::arg(std::string_view arg_name) const {
  const auto position = find_arg(arg_name);
  if (!position) fail("{} has no argument {}", label(), arg_name);
  return args.at(*position);
}

Operand& Node::arg(std::string_view arg_name) {
  return const_cast<Operand&>(std::as_const(*this).arg(arg_name));
}

std::optional<double> Node::number_arg(std::string_view arg_name) const {
  return find_arg(arg_name) ? arg(arg_name).number() : std::nullopt;
}

std::vector<ValueId> Node::inputs() const {
  std::vector<ValueId> values;
  for (const Operand& operand : args) {
    visit_leaves(operand, [&](const Operand& leaf) {
      if (leaf.is_value()) values.push_back(leaf.value);
    });
  }
  return values;
}

void Node::for_each_operand(const std::function<void(Operand&)>& change) {
  for (Operand& operand : args) visit_leaves(operand, change);
}

std::string Node::label() const {
  return fmt::format("{} ({}{}{})", name, op->handle ? "aten::" : "", op->name,
                     scopes.empty() ? "" : ", in module " + scopes.back().path);
}

Node Node::derive(OpPtr new_op, std::vector<Operand> new_args,
                  std::vector<ValueId> new_outputs) const {
  new_args = with_defaults(*new_op, std::move(new_args));
  return {std::move(new_op), std::move(new_args), std::move(new_outputs), name, scopes, autocast};
}

ValueId Graph::new_value(Type type) {
  types.push_back(std::move(type));
  return n_values() - 1;
}

const Type& Graph::type(const Operand& operand) const {
  static const Type none;
  return operand.is_value() ? types.at(operand.value) : none;
}

Operand Graph::append(const Node& origin, OpPtr op, std::vector<Operand> args, Type type) {
  nodes.push_back(origin.derive(std::move(op), std::move(args), {new_value(std::move(type))}));
  return Operand::of(nodes.back().output());
}

std::vector<Operand> with_defaults(const Op& op, std::vector<Operand> given) {
  if (!op.handle) return given;
  const auto& arguments = op.handle->schema().arguments();
  for (size_t i = given.size(); i < arguments.size(); ++i) {
    given.push_back(to_operand(arguments[i].default_value().value_or(c10::IValue())));
  }
  return given;
}

Operand to_operand(const c10::IValue& constant) {
  if (!constant.isList()) return Operand::literal(constant);
  std::vector<Operand> items;
  for (const c10::IValue& item : constant.toListRef()) items.push_back(to_operand(item));
  return Operand::list(constant.toList().elementType(), std::move(items));
}

}  // namespace dropcast
