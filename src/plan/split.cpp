#include "plan/split.h"

#include "axes/moves.h"
#include "model/edit.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

c10::IValue repeat_rows(const Stack& args, const Node& /*node*/, const Tile& tile) {
  const at::Tensor& rows = args[0].toTensor();
  if (tile.n_samples == 1) return rows;
  Shape shape = rows.sizes().vec();
  shape.insert(shape.begin() + 1, tile.n_samples);
  const at::Tensor copies = rows.unsqueeze(1).expand(shape);
  if (tile.n_rows == 1) return copies[0];
  at::Tensor result = at::empty(with_rows(tile.batch_size(), rows.sizes().slice(1)), rows.options(),
                                rows.suggest_memory_format());
  result.unflatten(0, {tile.n_rows, tile.n_samples}).copy_(copies);
  return result;
}

/// Whether a value can be repeated by rows at any length.
bool is_repeatable(const Type& type) {
  return type.rows && (type.rows->before == 1 || type.length_on(type.rows->axis) == nullptr);
}

class Splitter {
 public:
  explicit Splitter(const Graph& graph)
      : graph_(graph),
        links_(graph),
        from_input_(find_dependents(graph, graph.inputs)),
        is_present_(graph.n_values()),
        parts_{graph, graph.without_nodes()} {
    parts_.shared.outputs.clear();
    parts_.sampled.inputs.clear();
    const std::vector<bool> is_sampled = find_sampled(graph);
    for (const Node& node : graph.nodes) {
      if (is_sampled[node.output()]) add(node);
    }
    for (const ValueId output : graph.outputs) require(output, {});
  }

  SplitGraph result() const { return {prune(parts_.shared), prune(parts_.sampled)}; }

 private:
  void add(const Node& node) {
    for (const ValueId value : node.inputs()) require(value, node);
    parts_.sampled.nodes.push_back(node);
    for (const ValueId value : node.outputs) is_present_[value] = true;
  }

  /// Makes a value available in the sampled part. One that is not worth repeating, or can't be
  /// repeated, is computed there again.
  void require(ValueId value, const Node& user) {
    static const OpPtr repeat = value_op("repeat", {"rows"}, repeat_rows);
    if (is_present_[value] || graph_.weights.contains(value)) return;
    const Type& type = graph_.types[value];
    if (!from_input_[value] || !is_repeatable(type))
      return add(*links_.producer(Operand::of(value)));
    Graph& sampled = parts_.sampled;
    const Operand rows = type.has_rows_first()
                             ? Operand::of(value)
                             : append_to_rows(parts_.shared, user, Operand::of(value));
    parts_.shared.outputs.push_back(rows.value);
    const Type& boundary = parts_.shared.type(rows);
    sampled.inputs.push_back(sampled.new_value(boundary));
    const Operand repeated =
        sampled.append(user, repeat, {Operand::of(sampled.inputs.back())}, boundary);
    if (!type.has_rows_first()) append_from_rows(sampled, user, repeated, *type.rows);
    sampled.nodes.back().outputs = {value};
    is_present_[value] = true;
  }

  const Graph& graph_;
  Links links_;
  std::vector<bool> from_input_;
  std::vector<bool> is_present_;
  SplitGraph parts_;
};

}  // namespace

SplitGraph split(const Graph& graph) { return Splitter(graph).result(); }

}  // namespace dropcast
