#include "canonical/mutation.h"

#include <algorithm>

#include "canonical/views.h"
#include "model/edit.h"
#include "model/frame.h"
#include "model/traits.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Appends a node that runs `body`, in which writes are allowed, on a copy of `args[target]`, and
/// gives that copy.
Operand append_on_copy(Graph& graph, const Node& origin, Graph body,
                       const std::vector<Operand>& args, size_t target) {
  static const OpPtr op =
      value_op("on_copy", {}, [](const Stack& given, const Node& node, const Tile& tile) {
        const auto tensor = [](const c10::IValue& value) { return value.toTensor(); };
        return node.body->run(collect(given, tensor), tile)[0];
      });
  const ValueId copy = std::exchange(body.inputs[target], body.new_value());
  body.nodes.insert(body.nodes.begin(), origin.derive(aten_op("clone"),
                                                      {Operand::of(body.inputs[target]),
                                                       number(at::MemoryFormat::Contiguous)},
                                                      {copy}));
  body.outputs = {copy};
  Operand result = graph.append(origin, op, args, graph.type(args[target]));
  graph.nodes.back().body = std::make_shared<const Program>(std::move(body));
  return result;
}

std::vector<Operand> value_operands(const Node& node) {
  return collect(node.inputs(), [](ValueId value) { return Operand::of(value); });
}

/// An in-place op keeps its target's dtype, and its pure variant may not. Single elements show it.
at::ScalarType pure_dtype(const Graph& graph, const Node& pure) {
  if (family_of(pure) != Family::kPointwise) {
    return pure.is_any({"cumsum", "cumprod"}) && !at::isFloatingType(graph.type(pure.args[0]).dtype)
               ? at::kLong
               : graph.type(pure.args[0]).dtype;
  }
  const Tensors ones = collect(pure.inputs(), [&](ValueId value) {
    return at::ones(Shape(graph.types[value].rank(), 1), graph.types[value].dtype);
  });
  return Program(graph_of(graph, pure)).run(ones, {})[0].scalar_type();
}

class MutationRemover {
 public:
  explicit MutationRemover(const SpecialGraph& special)
      : is_alias_(special.is_alias),
        result_(special.graph.without_nodes()),
        states_(result_.n_values()) {
    for (ValueId value = 0; value < result_.n_values(); ++value)
      states_[value] = {value, value, nullptr, 0, value};
    for (const Node& node : special.graph.nodes) visit(node);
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

  /// The node, reading what its arguments hold now.
  Node updated(Node node) {
    node.for_each_operand([&](Operand& operand) {
      if (operand.is_value()) operand.value = read(operand.value);
    });
    return node;
  }

  /// Takes the view again if its memory was written to since.
  ValueId read(ValueId value) {
    State& known = state(value);
    if (known.n_writes == state(known.root).n_writes) return known.current;
    Node view = updated(*known.view);
    for (ValueId& output : view.outputs) output = result_.new_value(result_.types[output]);
    result_.nodes.push_back(view);
    known.n_writes = state(known.root).n_writes;
    known.current = view.outputs[known.view_index];
    return known.current;
  }

  Operand write_through(const Node& view, size_t index, const Operand& content) {
    if (const auto base = append_inverse(result_, view, index, content)) return *base;
    Graph body = graph_of(result_, view);
    body.inputs.push_back(body.new_value());
    body.append(view, aten_op("copy_"),
                {Operand::of(body.outputs[index]), Operand::of(body.inputs.back())});
    std::vector<Operand> args = value_operands(view);
    args.push_back(content);
    return append_on_copy(result_, view, std::move(body), args, 0);
  }

  void write(ValueId value, const Operand& content) {
    State& known = state(value);
    if (known.view == nullptr) {
      ++known.n_writes;
    } else {
      write(known.view->args[0].value,
            write_through(updated(*known.view), known.view_index, content));
      known.n_writes = state(known.root).n_writes;
    }
    known.current = content.value;
  }

  /// What the node's argument at `position` holds after it.
  Operand append_pure(const Node& node, size_t position) {
    const Type& target = result_.type(node.args[position]);
    if (const OpPtr op = position == 0 ? pure_variant(*node.op) : nullptr) {
      const at::ScalarType dtype =
          pure_dtype(result_, node.derive(op, node.args, {node.args[0].value}));
      return append_cast(result_, node,
                         result_.append(node, op, node.args, target.with_dtype(dtype)),
                         target.dtype);
    }
    Node before = node;
    before.args.resize(position);
    return append_on_copy(result_, node, graph_of(result_, node), value_operands(node),
                          before.inputs().size());
  }

  void visit(const Node& node) {
    const std::vector<size_t> written = written_arguments(node);
    if (written.empty()) return visit_pure(node);
    const Operand& target = node.args[written[0]];
    if (written.size() > 1 || !target.is_value() || node.outputs.size() > 1) {
      refuse("{} writes to several tensors at once, which is not supported", node.label());
    }
    write(target.value, append_pure(updated(node), written[0]));
    for (const ValueId output : node.outputs)
      states_[output].same_as = states_[target.value].same_as;
  }

  void visit_pure(const Node& node) {
    Node pure = updated(node);
    result_.nodes.push_back(std::move(pure));
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (!is_alias_[node.outputs[i]]) continue;
      State& known = states_[node.outputs[i]];
      known.root = state(node.args[0].value).root;
      known.view = &node;
      known.view_index = i;
      known.n_writes = state(known.root).n_writes;
    }
  }

  const std::vector<bool>& is_alias_;
  Graph result_;
  std::vector<State> states_;
};

}  // namespace

Graph remove_mutation(const SpecialGraph& special) {
  return prune(MutationRemover(special).result());
}

}  // namespace dropcast
