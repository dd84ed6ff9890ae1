#include "model/edit.h"

#include <algorithm>

namespace dropcast {
namespace {

const Node* if_calls(const Node* node, std::initializer_list<std::string_view> ops) {
  return node != nullptr && node->is_any(ops) ? node : nullptr;
}

}  // namespace

Links::Links(const Graph& graph)
    : producers_(graph.n_values()), users_(graph.n_values()), is_output_(graph.n_values()) {
  for (const Node& node : graph.nodes) {
    for (const ValueId value : node.outputs) producers_[value] = &node;
    for (const ValueId value : node.inputs()) users_[value].push_back(&node);
  }
  for (const ValueId value : graph.outputs) is_output_[value] = true;
}

const Node* Links::producer(const Operand& operand) const {
  return operand.is_value() ? producers_.at(operand.value) : nullptr;
}

const Node* Links::producer(const Operand& operand,
                            std::initializer_list<std::string_view> ops) const {
  return if_calls(producer(operand), ops);
}

const Node* Links::only_user(ValueId value) const {
  return users(value).size() == 1 && !is_output_[value] ? users(value)[0] : nullptr;
}

const Node* Links::only_user(ValueId value, std::initializer_list<std::string_view> ops) const {
  return if_calls(only_user(value), ops);
}

Graph rewrite(const Graph& graph, const Rule& rule) {
  Graph result = graph.without_nodes();
  for (const Node& node : graph.nodes) {
    if (!rule(node, result)) result.nodes.push_back(node);
  }
  return result;
}

bool replace(Graph& graph, const Node& origin, OpPtr op, std::vector<Operand> args) {
  graph.nodes.push_back(origin.derive(std::move(op), std::move(args), origin.outputs));
  return true;
}

void substitute(Node& node, const std::map<ValueId, Operand>& replacements) {
  node.for_each_operand([&](Operand& operand) {
    if (replacements.contains(operand.value)) operand = replacements.at(operand.value);
  });
}

Graph prune(const Graph& graph) {
  std::vector<bool> needed(graph.n_values());
  for (const ValueId value : graph.outputs) needed[value] = true;
  Graph result = graph.without_nodes();
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    if (std::ranges::none_of(node.outputs, [&](ValueId value) { return needed[value]; }) &&
        written_arguments(node).empty()) {
      continue;
    }
    for (const ValueId value : node.inputs()) needed[value] = true;
    result.nodes.push_back(node);
  }
  std::ranges::reverse(result.nodes);
  std::erase_if(result.weights, [&](const auto& entry) { return !needed[entry.first]; });
  return result;
}

Graph renumber(const Graph& graph) {
  Graph result;
  result.full_length = graph.full_length;
  std::vector<ValueId> numbers(graph.n_values(), kNoValue);
  const auto number_of = [&](ValueId value) {
    if (numbers[value] != kNoValue) return numbers[value];
    numbers[value] = result.new_value(graph.types[value]);
    if (graph.weights.contains(value)) result.weights[numbers[value]] = graph.weights.at(value);
    return numbers[value];
  };
  result.inputs = collect(graph.inputs, number_of);
  for (Node node : graph.nodes) {
    node.for_each_operand([&](Operand& operand) {
      if (operand.is_value()) operand.value = number_of(operand.value);
    });
    node.outputs = collect(node.outputs, number_of);
    result.nodes.push_back(std::move(node));
  }
  result.outputs = collect(graph.outputs, number_of);
  return result;
}

Graph graph_of(const Graph& outer, const Node& node) {
  Graph graph;
  Node local = node;
  local.for_each_operand([&](Operand& operand) {
    if (!operand.is_value()) return;
    operand.value = graph.new_value(outer.type(operand));
    graph.inputs.push_back(operand.value);
  });
  for (ValueId& output : local.outputs) output = graph.new_value(outer.types[output]);
  graph.outputs = local.outputs;
  graph.nodes = {std::move(local)};
  return graph;
}

std::vector<bool> find_dependents(const Graph& graph, const std::vector<ValueId>& sources,
                                  const std::function<bool(const Node&)>& is_source) {
  std::vector<bool> depends(graph.n_values());
  for (const ValueId value : sources) depends[value] = true;
  for (const Node& node : graph.nodes) {
    if ((is_source && is_source(node)) ||
        std::ranges::any_of(node.inputs(), [&](ValueId value) { return depends[value]; })) {
      for (const ValueId value : node.outputs) depends[value] = true;
    }
  }
  return depends;
}

std::vector<size_t> written_arguments(const Node& node) {
  std::vector<size_t> positions;
  if (!node.op->handle) return positions;
  const auto& arguments = node.op->handle->schema().arguments();
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = arguments[i].alias_info();
    if (alias != nullptr && alias->isWrite() && !node.args[i].is_none()) positions.push_back(i);
  }
  return positions;
}

at::Tensor weight_of(const Graph& graph, const Operand& operand) {
  const auto found = graph.weights.find(operand.value);
  return found == graph.weights.end() ? at::Tensor() : found->second.tensor;
}

int64_t axis_of(const Operand& operand, int64_t rank) {
  return c10::maybe_wrap_dim(operand.constant.toInt(), rank);
}

Operand sizes_of(const Type& type, int64_t full_length) {
  std::vector<Operand> sizes;
  for (int64_t axis = 0; axis < type.rank(); ++axis) {
    const bool has_length = type.length_on(axis) != nullptr;
    sizes.push_back(Operand::of(Extent{type.shape[axis] / (has_length ? full_length : 1),
                                       type.rows && type.rows->axis == axis, has_length}));
  }
  return Operand::list(c10::IntType::get(), std::move(sizes));
}

Operand append_resized(Graph& graph, const Node& origin, const std::string& op,
                       const Operand& value, const Type& type) {
  if (graph.type(value) == type) return value;
  return graph.append(origin, aten_op(op), {value, sizes_of(type, graph.full_length)}, type);
}

std::optional<double> number_of(const Graph& graph, const Operand& operand) {
  const at::Tensor weight = weight_of(graph, operand);
  if (!weight.defined() || weight.dim() != 0 || weight.is_complex()) return operand.number();
  return weight.item<double>();
}

Operand add_weight(Graph& graph, std::string name, at::Tensor tensor) {
  const ValueId value = graph.new_value(Type::of(tensor));
  graph.weights[value] = {std::move(name), std::move(tensor)};
  return Operand::of(value);
}

}  // namespace dropcast
