#include "model/frame.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "support/errors.h"

namespace dropcast {
namespace {

Stack flatten_lists(Stack results) {
  if (results.size() == 1 && !results[0].isList()) return results;
  Stack flat;
  for (c10::IValue& result : results) {
    if (result.isList()) {
      for (const c10::IValue& item : result.toListRef()) flat.push_back(item);
    } else {
      flat.push_back(std::move(result));
    }
  }
  return flat;
}

bool is_out_of_memory(const c10::Error& error) {
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         error.msg().find("can't allocate memory") != std::string::npos;
}

void call_op(const Node& node, Stack& stack, const Tile& tile) {
  if (!node.autocast) return node.op->call(stack, node, tile);
  const at::DeviceType type = tile.device.type();
  at::autocast::set_autocast_dtype(type, *node.autocast);
  at::autocast::set_autocast_enabled(type, true);
  const auto restore =
      c10::make_scope_exit([type] { at::autocast::set_autocast_enabled(type, false); });
  node.op->call(stack, node, tile);
}

/// Gives one result for each of the node's outputs.
Stack call_node(const Node& node, Stack arguments, const Tile& tile) {
  try {
    call_op(node, arguments, tile);
  } catch (const c10::Error& error) {
    if (is_out_of_memory(error)) {
      C10_THROW_ERROR(OutOfMemoryError,
                      fmt::format("out of memory in {}: {}", node.label(), error.msg()));
    }
    refuse("the model fails at {}: {}", node.label(), error.msg());
  }
  Stack results = flatten_lists(std::move(arguments));
  if (results.size() != node.outputs.size()) {
    refuse("{} gives {} results where the model expects {}", node.label(), results.size(),
           node.outputs.size());
  }
  return results;
}

}  // namespace

Lifetimes find_lifetimes(const Graph& graph) {
  Lifetimes lifetimes(graph.nodes.size());
  std::vector<bool> needed(graph.n_values());
  for (const ValueId output : graph.outputs) needed[output] = true;
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    for (const auto& values : {graph.nodes[i].outputs, graph.nodes[i].inputs()}) {
      for (const ValueId value : values) {
        if (!needed[value]) lifetimes[i].push_back(value);
        needed[value] = true;
      }
    }
  }
  return lifetimes;
}

Frame::Frame(const Graph& graph, const Tensors& inputs, Tile tile)
    : values_(graph.n_values()), tile_(std::move(tile)) {
  for (const auto& [value, weight] : graph.weights) values_[value] = weight.tensor;
  for (size_t i = 0; i < graph.inputs.size(); ++i) values_[graph.inputs[i]] = inputs.at(i);
}

c10::IValue Frame::evaluate(const Operand& operand) const {
  if (operand.is_value()) return values_.at(operand.value);
  if (const auto& extent = operand.extent) {
    return extent->factor * (extent->has_rows ? tile_.batch_size() : 1) *
           (extent->has_length ? tile_.length : 1);
  }
  if (!operand.is_list()) return operand.constant;
  c10::impl::GenericList list(operand.item_type);
  list.reserve(operand.items.size());
  for (const Operand& item : operand.items) list.push_back(evaluate(item));
  return list;
}

void Frame::step(const Node& node, const std::vector<ValueId>& last_uses) {
  Stack stack;
  stack.reserve(node.args.size());
  for (const Operand& operand : node.args) stack.push_back(evaluate(operand));
  release(last_uses);
  stack = call_node(node, std::move(stack), tile_);
  for (size_t i = 0; i < node.outputs.size(); ++i) values_[node.outputs[i]] = std::move(stack[i]);
}

void Frame::release(const std::vector<ValueId>& values) {
  for (const ValueId value : values) values_[value] = c10::IValue();
}

Program::Program(Graph graph) : graph_(std::move(graph)), lifetimes_(find_lifetimes(graph_)) {}

Tensors Program::run(const Tensors& inputs, const Tile& tile) const {
  Frame frame(graph_, inputs, tile);
  for (size_t i = 0; i < graph_.nodes.size(); ++i) {
    frame.step(graph_.nodes[i], lifetimes_[i]);
    frame.release(lifetimes_[i]);
  }
  Tensors outputs;
  for (const ValueId output : graph_.outputs) {
    outputs.push_back(frame[output].isNone() ? at::Tensor() : frame[output].toTensor());
  }
  return outputs;
}

}  // namespace dropcast
