#include "plan/split.h"

#include "plan/edit.h"
#include "plan/site.h"

namespace dropcast {
namespace {

OpPtr repeat_op() {
  return value_op("repeat", [](const Stack& args, const Tile& tile) {
    const at::Tensor& rows = args[0].toTensor();
    if (tile.n_samples == 1) return rows;
    Shape shape = rows.sizes().vec();
    shape.insert(shape.begin() + 1, tile.n_samples);
    const at::Tensor copies = rows.unsqueeze(1).expand(shape);
    if (tile.n_rows == 1) return copies[0];
    at::Tensor result = at::empty(with_rows(tile.batch_size(), rows.sizes().slice(1)),
                                  rows.options(), rows.suggest_memory_format());
    result.unflatten(0, {tile.n_rows, tile.n_samples}).copy_(copies);
    return result;
  });
}

bool has_rows_first(const Fact& fact, const Facts& facts) {
  return fact.layout == RowLayout{} && fact.shape[0] == facts.n_rows;
}

class Splitter {
 public:
  Splitter(const Graph& graph, const Facts& facts)
      : graph_(graph), facts_(facts), links_(graph), is_present_(graph.n_values) {
    parts_.shared = graph;
    parts_.shared.outputs.clear();
    parts_.sampled = {{}, {}, graph.weights, {}, graph.n_values};
    const std::vector<bool> is_sampled = find_sampled(graph);
    for (const Node& node : graph.nodes) {
      if (is_sampled[node.output()]) add(node);
    }
    for (const ValueId output : graph.outputs) {
      require(output, {});
      parts_.sampled.outputs.push_back(append_to_rows(parts_.sampled, output));
    }
  }

  SplitGraph result() const { return {prune(parts_.shared), prune(parts_.sampled)}; }

 private:
  void add(const Node& node) {
    for (const ValueId value : node.inputs()) require(value, node);
    parts_.sampled.nodes.push_back(node);
    for (const ValueId value : node.outputs) is_present_[value] = true;
  }

  /// Makes a value available in the sampled part. One that can't safely be repeated by rows, such
  /// as a size, is computed there again.
  void require(ValueId value, const Node& user) {
    if (is_present_[value] || graph_.weights.contains(value)) return;
    const Fact& fact = facts_[value];
    if (!fact.is_layout_certain) return add(*links_.producer(Operand::of(value)));
    parts_.shared.outputs.push_back(append_to_rows(parts_.shared, value));
    Graph& sampled = parts_.sampled;
    sampled.inputs.push_back(sampled.new_value());
    Operand repeated = sampled.append(user, repeat_op(), {Operand::of(sampled.inputs.back())});
    if (!has_rows_first(fact, facts_)) {
      const auto from_rows = [layout = *fact.layout](const Stack& args, const Tile& /*tile*/) {
        return layout.from_rows(args[0].toTensor());
      };
      sampled.append(user, value_op("from_rows", from_rows), {repeated});
    }
    sampled.nodes.back().outputs = {value};
    is_present_[value] = true;
  }

  ValueId append_to_rows(Graph& graph, ValueId value) const {
    if (has_rows_first(facts_[value], facts_)) return value;
    const auto to_rows = [layout = *facts_[value].layout](const Stack& args, const Tile& tile) {
      return layout.to_rows(args[0].toTensor(), tile.batch_size());
    };
    return graph.append({}, value_op("to_rows", to_rows), {Operand::of(value)}).value;
  }

  const Graph& graph_;
  const Facts& facts_;
  Links links_;
  std::vector<bool> is_present_;
  SplitGraph parts_;
};

}  // namespace

std::vector<bool> find_sampled(const Graph& graph) { return find_dependents(graph, {}, is_site); }

SplitGraph split(const Graph& graph, const Facts& facts) { return Splitter(graph, facts).result(); }

}  // namespace dropcast
