#include "plan/mutation.h"

#include <algorithm>

#include "model/frame.h"
#include "plan/edit.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// For `relu_`, `relu`. Null if there is no such op with the same arguments.
OpPtr pure_variant(const Node& node) {
  const c10::FunctionSchema& schema = node.op->handle->schema();
  if (!node.op->name.ends_with('_') || node.op->name.ends_with("__")) return nullptr;
  const std::string name = node.op->name.substr(0, node.op->name.size() - 1);
  for (const std::string& overload : {schema.overload_name(), std::string("int")}) {
    OpPtr op = find_aten_op(overload.empty() ? name : fmt::format("{}.{}", name, overload));
    if (op && std::ranges::equal(op->handle->schema().arguments(), schema.arguments(), {},
                                 &c10::Argument::name, &c10::Argument::name)) {
      return op;
    }
  }
  return nullptr;
}

/// `op`, writing to a copy of its argument, which it returns.
OpPtr on_copy(const OpPtr& op, size_t position) {
  return own_op("copy_and_" + op->name, [op, position](Stack& stack, const Tile& tile) {
    const at::Tensor copy = stack.at(position).toTensor().clone(at::MemoryFormat::Contiguous);
    stack[position] = copy;
    op->call(stack, tile);
    stack = {copy};
  });
}

/// Takes the arguments of `view`, then new content for its output `index`. Gives the new base.
OpPtr write_through(const Node& view, size_t index) {
  return value_op("write_through", [view, index](Stack stack, const Tile& tile) {
    const at::Tensor content = torch::jit::pop(stack).toTensor();
    at::Tensor base = stack.at(0).toTensor().clone(at::MemoryFormat::Contiguous);
    stack[0] = base;
    const at::Tensor part = call_node(view, std::move(stack), tile).at(index).toTensor();
    // An op such as `contiguous` gave a view of the original and gives a copy of this one.
    if (!part.is_alias_of(base)) return base.copy_(content.reshape(base.sizes()));
    part.copy_(content);
    return base;
  });
}

class MutationRemover {
 public:
  MutationRemover(const Graph& graph, const Tensors& inputs, const Tile& tile)
      : frame_(graph, inputs, tile),
        result_{graph.inputs, graph.outputs, graph.weights, {}, graph.n_values},
        states_(graph.n_values) {
    for (ValueId value = 0; value < graph.n_values; ++value) {
      states_[value].root = states_[value].current = states_[value].same_as = value;
    }
    const Lifetimes lifetimes = find_lifetimes(graph);
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      visit(graph.nodes[i]);
      frame_.release(lifetimes[i]);
    }
    for (ValueId& output : result_.outputs) output = read(output);
  }

  const Graph& result() const { return result_; }

 private:
  /// What is known of a value of the original graph.
  struct State {
    ValueId same_as = kNoValue;  ///< The result of a write is the value that was written to.
    ValueId root = kNoValue;     ///< The owner of the memory.
    const Node* view = nullptr;  ///< The node that made this a view of its first argument.
    size_t view_index = 0;
    ValueId current = kNoValue;  ///< The content in the new graph ...
    int n_writes = 0;            ///< ... after this many writes to the root.
  };

  State& state(ValueId value) { return states_[states_[value].same_as]; }

  std::vector<Operand> read_arguments(const Node& node) {
    Node copy = node;
    copy.for_each_operand([&](Operand& operand) {
      if (operand.is_value()) operand.value = read(operand.value);
    });
    return copy.args;
  }

  /// Takes the view again if its memory was written to since.
  ValueId read(ValueId value) {
    State& known = state(value);
    if (known.n_writes == state(known.root).n_writes) return known.current;
    Node view =
        known.view->derive(known.view->op, read_arguments(*known.view), known.view->outputs);
    for (ValueId& output : view.outputs) output = result_.new_value();
    result_.nodes.push_back(view);
    known.n_writes = state(known.root).n_writes;
    return known.current = view.outputs[known.view_index];
  }

  void write(ValueId value, const Operand& content, const Node& origin) {
    State& known = state(value);
    if (known.view == nullptr) {
      ++known.n_writes;
    } else {
      std::vector<Operand> args = read_arguments(*known.view);
      args.push_back(content);
      write(known.view->args[0].value,
            result_.append(origin, write_through(*known.view, known.view_index), args), origin);
      known.n_writes = state(known.root).n_writes;
    }
    known.current = content.value;
  }

  void visit(const Node& node) {
    const std::vector<size_t> written = written_arguments(node);
    if (written.empty()) return visit_pure(node);
    const Operand& target = node.args[written[0]];
    if (written.size() > 1 || !target.is_value() || node.outputs.size() > 1) {
      refuse("{} writes to several tensors at once, which is not supported", node.label());
    }
    if (const ValueId root = state(target.value).root; result_.weights.contains(root)) {
      refuse(
          "{} changes {} on every call, which is training behaviour or state carried between "
          "rows. Save the model in eval mode, or with dropcast.export",
          node.label(), result_.weights[root].name);
    }
    const OpPtr op = pure_op(node, written[0]);
    write(target.value, result_.append(node, op, read_arguments(node)), node);
    frame_.step(node);
    for (const ValueId output : node.outputs)
      states_[output].same_as = states_[target.value].same_as;
  }

  /// An in-place op keeps its target's dtype, and its pure variant may not.
  OpPtr pure_op(const Node& node, size_t position) {
    if (OpPtr pure = pure_variant(node)) {
      Stack stack = frame_.arguments(node);
      const at::ScalarType dtype = stack[position].toTensor().scalar_type();
      stack = call_node(node.derive(pure, node.args, {0}), std::move(stack), frame_.tile());
      if (stack[0].toTensor().scalar_type() == dtype) return pure;
    }
    return on_copy(node.op, position);
  }

  void visit_pure(const Node& node) {
    Node pure = node.derive(node.op, read_arguments(node), node.outputs);
    result_.nodes.push_back(std::move(pure));
    frame_.step(node);
    if (node.args.empty() || !node.args[0].is_value()) return;
    const c10::IValue& base = frame_[node.args[0].value];
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const c10::IValue& output = frame_[node.outputs[i]];
      if (!base.isTensor() || !output.isTensor() || !output.isAliasOf(base)) continue;
      State& known = states_[node.outputs[i]];
      known.root = state(node.args[0].value).root;
      known.view = &node;
      known.view_index = i;
      known.n_writes = state(known.root).n_writes;
    }
  }

  Frame frame_;
  Graph result_;
  std::vector<State> states_;
};

}  // namespace

Graph normalise_views(const Graph& graph) {
  return rewrite(graph, [](const Node& node, Graph& result) {
    if (node.is_any({"view", "_unsafe_view"}) && node.find_arg("size")) {
      return replace(result, node, aten_op("reshape"), node.args);
    }
    if (node.is("view_as")) return replace(result, node, aten_op("reshape_as"), node.args);
    if (!node.op->handle || !node.op->handle->hasTag(at::Tag::inplace_view)) return false;
    const OpPtr pure = pure_variant(node);
    if (!pure) refuse("{} resizes a tensor in place, which is not supported", node.label());
    return replace(result, node, pure, node.args);
  });
}

Graph remove_mutation(const Graph& graph, const Tensors& inputs, const Tile& tile) {
  const auto is_pure = [](const Node& node) { return written_arguments(node).empty(); };
  if (std::ranges::all_of(graph.nodes, is_pure)) return graph;
  return prune(MutationRemover(graph, clone(inputs), tile).result());
}

}  // namespace dropcast
