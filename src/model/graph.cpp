#include "model/graph.h"

#include <algorithm>
#include <sstream>

#include "support/errors.h"

namespace dropcast {
namespace {

template <typename OperandType, typename Visit>
void visit_leaves(OperandType& operand, const Visit& visit) {
  if (!operand.is_list()) visit(operand);
  for (auto& item : operand.items) visit_leaves(item, visit);
}

std::string operand_text(const Graph& graph, const Operand& operand);

std::string operands_text(const Graph& graph, const std::vector<Operand>& operands) {
  std::vector<std::string> texts;
  texts.reserve(operands.size());
  for (const Operand& operand : operands) texts.push_back(operand_text(graph, operand));
  return fmt::to_string(fmt::join(texts, ", "));
}

std::string operand_text(const Graph& graph, const Operand& operand) {
  if (operand.is_list()) return "[" + operands_text(graph, operand.items) + "]";
  if (graph.weights.contains(operand.value)) return graph.weights.at(operand.value).name;
  if (operand.is_value()) return fmt::format("%{}", operand.value);
  if (operand.constant.isTensor())
    return "tensor" + shape_text(operand.constant.toTensor().sizes());
  std::ostringstream text;
  text << operand.constant;
  return text.str();
}

}  // namespace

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
  if (!op->handle) return std::nullopt;
  return op->handle->schema().argumentIndexWithName(arg_name);
}

const Operand& Node::arg(std::string_view arg_name) const {
  const auto position = find_arg(arg_name);
  if (!position) fail("{} has no argument {}", label(), arg_name);
  return args.at(*position);
}

Operand& Node::arg(std::string_view arg_name) {
  return const_cast<Operand&>(std::as_const(*this).arg(arg_name));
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
  return {std::move(new_op), std::move(new_args), std::move(new_outputs), name, scopes};
}

Operand Graph::append(const Node& origin, OpPtr op, std::vector<Operand> args) {
  nodes.push_back(origin.derive(std::move(op), std::move(args), {new_value()}));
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

std::string to_text(const Graph& graph) {
  std::string text = fmt::format("inputs %{}\n", fmt::join(graph.inputs, ", %"));
  for (const Node& node : graph.nodes) {
    text += fmt::format("%{} = {}({})\n", fmt::join(node.outputs, ", %"), node.op->name,
                        operands_text(graph, node.args));
  }
  return text + fmt::format("return %{}\n", fmt::join(graph.outputs, ", %"));
}

}  // namespace dropcast
