// A graph for a single row can't mix any, and does not say which of its axes they belong on. So
// there the rows move to whatever axis an op treats in parallel, or else the op runs row by row.

#include "axes/lifter.h"

#include <algorithm>
#include <set>

#include "axes/moves.h"
#include "axes/probe.h"
#include "canonical/canonical.h"
#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// Mixing outweighs doubt, and an earlier node a later one.
Verdict worse(Verdict a, Verdict b) {
  if (a.kind != b.kind) return a.kind > b.kind ? a : b;
  return a.position <= b.position ? a : b;
}

/// Lower is better: the rows as a whole axis, or else as its first factor. Worst is a share of the
/// last axis, which layers take for features.
int awkwardness(const Shape& shape, Layout layout) {
  if (shape[layout.axis] == 1) return 0;
  return (layout.before == 1 ? 1 : 2) + (layout.axis + 1 == std::ssize(shape) ? 2 : 0);
}

/// Indices of that type which count along the axis of its rows.
Operand append_counter(Graph& graph, const Node& origin, const Type& type) {
  const int64_t n_per_row = type.shape[type.rows->axis];
  const Operand line = graph.append(origin, aten_op("arange"),
                                    {Operand::of(Extent{n_per_row, true}), number(type.dtype)},
                                    {type.dtype, {n_per_row}, Layout{0, type.rows->before}});
  Type column = type;
  std::ranges::fill(column.shape, 1);
  column.shape[type.rows->axis] = n_per_row;
  return append_resized(graph, origin, "expand",
                        append_resized(graph, origin, "reshape", line, column), type);
}

}  // namespace

Lifter::Lifter(const Graph& graph, int64_t n_rows, const SiteShapes& other_batch,
               const Choices& choices, at::Device device)
    : source_(graph),
      n_rows_(n_rows),
      other_batch_(other_batch),
      choices_(choices),
      device_(device),
      verdicts_(graph.n_values()),
      holds_data_(graph.n_values()),
      result_{{}, graph.without_nodes()} {
  for (const ValueId input : graph.inputs) {
    graph_.types[input] = lifted_type(input, {});
    holds_data_[input] = true;
  }
  for (; position_ < graph.nodes.size(); ++position_) visit(graph.nodes[position_]);
  finish();
}

Type Lifter::lifted_type(ValueId value, Layout layout) const {
  return source_.types[value].for_one_of(n_rows_, layout);
}

at::Tensor Lifter::common_part(const at::Tensor& constant, Layout layout) const {
  if (!constant.defined()) return {};
  const at::Tensor rows = layout.to_rows(constant, n_rows_);
  return agree(rows, rows[0].expand_as(rows)) ? rows[0].clone() : at::Tensor();
}

void Lifter::visit(const Node& node) {
  Verdict verdict;
  for (const ValueId value : node.inputs()) verdict = worse(verdict, verdicts_[value]);
  if (verdict.kind == Verdict::kMixed && node.is("full_like")) {
    const Type& type = source_.type(node);
    graph_.weights[node.output()] = {"constant",
                                     at::full(type.shape, node.args[1].constant.toScalar(),
                                              at::device(device_).dtype(type.dtype))};
    return;
  }
  const bool holds_data =
      std::ranges::any_of(content_inputs(node), [&](ValueId value) { return holds_data_[value]; });
  for (const ValueId value : node.outputs) holds_data_[value] = holds_data;
  if (verdict.kind == Verdict::kSeparate) {
    verdict = {lift(node), position_};
    // A mask that is scaled by its own sum, as DropBlock's is, takes nothing from another row's
    // data.
    if (verdict.kind == Verdict::kMixed && !holds_data) verdict.kind = Verdict::kUnknown;
  }
  if (verdict.kind != Verdict::kSeparate) {
    for (const ValueId value : node.outputs) verdicts_[value] = verdict;
  }
  if (!node.site) return;
  const auto rows = verdict.kind == Verdict::kSeparate ? rows_of(node.output()) : Layout{};
  result_.sites[node.site->stream.site] = rows;
  if (verdict.kind == Verdict::kSeparate) graph_.nodes.back().site->stream.layout = rows;
}

Verdict::Kind Lifter::lift(const Node& node) {
  if (fold_constant(graph_, node, device_)) return Verdict::kSeparate;
  const auto is_weight = [&](ValueId value) { return graph_.weights.contains(value); };
  if (!std::ranges::all_of(shaping_inputs(source_, node), is_weight) ||
      node.op->name.starts_with("as_strided"))
    return Verdict::kUnknown;
  if (std::ranges::none_of(node.inputs(),
                           [&](ValueId value) { return rows_of(value).has_value(); }))
    return lift_without_rows(node);
  if (node.is("reshape")) return lift_reshape(node);
  if (lift_along_rows(node)) return Verdict::kSeparate;
  const auto signature = signature_of(source_, node);
  if (n_rows_ > 1) return signature ? lift_by_signature(node, *signature) : lift_by_probe(node);
  if (signature ? lift_on_any_label(node, *signature) : lift_by_probe(node) == Verdict::kSeparate)
    return Verdict::kSeparate;
  return node.site ? Verdict::kUnknown : lift_by_row(node);
}

// The first is taken unless another is chosen. The rows may lie where each operand is broadcast, or
// is a constant that turns out to be the same for each row.
std::vector<std::optional<Layout>> Lifter::list_options(const Node& node,
                                                        const Signature& signature) const {
  const Shape& shape = source_.type(node).shape;
  const auto other = node.site ? other_batch_.find(node.site->stream.site) : other_batch_.end();
  const bool is_settled = other != other_batch_.end() && other->second.size() == shape.size();
  std::vector<std::optional<Layout>> options;
  if (!is_settled || other->second == shape) options.emplace_back();
  const std::vector<ValueId> inputs = node.inputs();
  for (int64_t axis = std::ssize(shape); axis-- > 0;) {
    bool is_possible = true;
    for (size_t i = 0; i < inputs.size(); ++i) {
      const auto own = find_label(signature.inputs[i], signature.outputs[0][axis]);
      is_possible &=
          !own || source_.types[inputs[i]].shape[*own] == 1 || graph_.weights.contains(inputs[i]);
    }
    if (is_settled ? other->second[axis] == shape[axis] : !is_possible) continue;
    for (const Layout layout : possible_layouts(shape, axis, n_rows_)) {
      const bool is_likely = node.site && axis < 3 && shape[axis] == n_rows_ &&
                             common_part(weight_of(graph_, node.args[0]), layout).defined();
      options.insert(is_likely ? options.begin() : options.end(), layout);
    }
  }
  return options;
}

Verdict::Kind Lifter::lift_without_rows(const Node& node) {
  const auto signature = signature_of(source_, node);
  std::optional<Layout> rows;
  if (signature) {
    const std::vector<std::optional<Layout>> options = list_options(node, *signature);
    options_[position_] = options;
    if (options.empty()) return Verdict::kUnknown;
    rows = choices_.contains(position_) ? choices_.at(position_) : options[0];
  }
  if (!rows) {
    graph_.nodes.push_back(node);
    return Verdict::kSeparate;
  }
  const int label = signature->outputs[0][rows->axis];
  return signature->is_parallel(label) ? lift_on_label(node, *signature, label, rows->before)
                                       : Verdict::kMixed;
}

Verdict::Kind Lifter::lift_reshape(const Node& node) {
  Operand value = node.args[0];
  const Type& given = graph_.type(value);
  const Shape shape = source_.type(node).shape.empty() ? Shape{1} : source_.type(node).shape;
  std::vector<Layout> layouts =
      follow_reshape(given.shape_for(n_rows_), *given.rows, n_rows_, shape);
  if (layouts.empty() && n_rows_ > 1) return Verdict::kUnknown;
  if (layouts.empty()) {
    value = append_to_rows(graph_, node, value);
    layouts.emplace_back();
  }
  const Layout best = std::ranges::min(layouts, {}, std::bind_front(awkwardness, shape));
  graph_.types[node.output()] = lifted_type(node.output(), best);
  replace(graph_, node, node.op, {value, sizes_of(graph_.type(node))});
  return Verdict::kSeparate;
}

// Cutting and joining keep the rows apart, also along their own axis, if each piece has all of
// them.
bool Lifter::lift_along_rows(const Node& node) {
  if (!node.is_any({"slice", "slice_scatter", "cat"})) return false;
  const int64_t axis = node.arg("dim").constant.toInt();
  // The places along the axis that hold each row once.
  std::set<int64_t> blocks;
  for (const ValueId value : node.inputs()) {
    if (!rows_of(value) || rows_of(value)->axis != axis) return false;
    blocks.insert(source_.types[value].shape[axis] / rows_of(value)->before);
  }
  const int64_t block = *blocks.begin();
  const int64_t size = source_.type(node).shape[axis];
  if (blocks.size() > 1 || size == 0 || block == 0 || size % block != 0) return false;
  Node lifted = node;
  if (!node.is("cat")) {
    if (node.number_arg("step") != 1 || node.arg("start").constant.toInt() % block != 0)
      return false;
    for (const char* name : {"start", "end"})
      lifted.arg(name) = Operand::of(Extent{node.arg(name).constant.toInt() / n_rows_, true});
  }
  graph_.types[node.output()] = lifted_type(node.output(), {axis, size / block});
  graph_.nodes.push_back(lifted);
  return true;
}

Verdict::Kind Lifter::lift_by_signature(const Node& node, const Signature& signature) {
  std::set<std::pair<int, int64_t>> places;
  const std::vector<ValueId> inputs = node.inputs();
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (const auto& rows = rows_of(inputs[i]))
      places.emplace(signature.inputs[i][rows->axis], rows->before);
  }
  const auto [label, before] = *places.begin();
  if (places.size() > 1 || !signature.is_parallel(label)) return Verdict::kMixed;
  return lift_on_label(node, signature, label, before);
}

bool Lifter::lift_on_any_label(const Node& node, const Signature& signature) {
  const std::vector<ValueId> inputs = node.inputs();
  std::vector<std::pair<int, int64_t>> places;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto& rows = rows_of(inputs[i]);
    if (rows && !signature.inputs[i].empty())
      places.emplace_back(signature.inputs[i][rows->axis], rows->before);
  }
  for (const int label : signature.outputs[0]) places.emplace_back(label, 1);
  return std::ranges::any_of(places, [&](const std::pair<int, int64_t>& place) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (rows_of(inputs[i]) && !find_label(signature.inputs[i], place.first)) return false;
    }
    return signature.is_parallel(place.first) &&
           lift_on_label(node, signature, place.first, place.second) == Verdict::kSeparate;
  });
}

Verdict::Kind Lifter::lift_on_label(const Node& node, const Signature& signature, int label,
                                    int64_t before) {
  const std::vector<ValueId> inputs = node.inputs();
  const int64_t size = source_.type(node).shape[*find_label(signature.outputs[0], label)];
  const bool broadcasts =
      signature.broadcasts && (node.is("expand") || std::ranges::any_of(inputs, [&](ValueId value) {
                                 return rows_of(value).has_value();
                               }));
  std::vector<Operand> operands;
  for (size_t i = 0; i < inputs.size(); ++i) {
    Operand& operand = operands.emplace_back(Operand::of(inputs[i]));
    const auto axis = find_label(signature.inputs[i], label);
    const bool has_rows = rows_of(inputs[i]).has_value();
    if (!axis || (!has_rows && source_.type(operand).shape[*axis] == 1 && (broadcasts || size > 1)))
      continue;
    Type type = lifted_type(inputs[i], {*axis, before});
    type.shape[*axis] = size / n_rows_;
    if (signature.counters.contains(i) && signature.counters.at(i) == label) {
      operand = append_counter(graph_, node, type);
      continue;
    }
    if (!has_rows && n_rows_ > 1) {
      const at::Tensor part = common_part(weight_of(graph_, operand), *type.rows);
      // Integers that differ by the row may be offsets, which make indices pick from their own row.
      if (!part.defined())
        return at::isIntegralType(type.dtype, false) ? Verdict::kUnknown : Verdict::kMixed;
      operand = add_weight(graph_, graph_.weights.at(inputs[i]).name, part);
      if (broadcasts && size == n_rows_) continue;
    }
    operand = append_placed(graph_, node, operand, type.shape, *type.rows);
  }
  for (size_t i = 0; i < node.outputs.size(); ++i)
    graph_.types[node.outputs[i]] =
        lifted_type(node.outputs[i], {*find_label(signature.outputs[i], label), before});
  Node lifted = node;
  auto next = operands.begin();
  lifted.for_each_operand([&](Operand& operand) {
    if (operand.is_value()) operand = *next++;
  });
  if (node.is("expand")) lifted.args[1] = sizes_of(graph_.type(node));
  graph_.nodes.push_back(lifted);
  return Verdict::kSeparate;
}

Verdict::Kind Lifter::lift_by_probe(const Node& node) {
  const auto is_lone_number = [&](ValueId value) {
    return rows_of(value) && source_.types[value].rank() == 0;
  };
  if (std::ranges::any_of(node.inputs(), is_lone_number)) return Verdict::kUnknown;
  const Probe found = probe(graph_, node, n_rows_, device_);
  if (found.layouts.empty()) return found.has_mixed ? Verdict::kMixed : Verdict::kUnknown;
  for (size_t i = 0; i < node.outputs.size(); ++i)
    graph_.types[node.outputs[i]] = lifted_type(node.outputs[i], found.layouts[i]);
  graph_.nodes.push_back(node);
  return Verdict::kSeparate;
}

Verdict::Kind Lifter::lift_by_row(const Node& node) {
  if (!std::ranges::all_of(node.outputs,
                           [&](ValueId value) { return source_.types[value].is_tensor(); }))
    return Verdict::kUnknown;
  const std::vector<Operand> results = append_by_row(graph_, source_, node);
  for (size_t i = 0; i < results.size(); ++i) {
    const Type type = lifted_type(node.outputs[i], {});
    graph_.types[node.outputs[i]] = type;
    graph_.nodes.push_back(
        node.derive(aten_op("reshape"), {results[i], sizes_of(type)}, {node.outputs[i]}));
  }
  return Verdict::kSeparate;
}

void Lifter::finish() {
  for (ValueId& output : graph_.outputs) {
    result_.verdict = worse(result_.verdict, verdicts_[output]);
    Operand value = Operand::of(output);
    const Shape& shape = source_.type(value).shape;
    if (!rows_of(output) && !shape.empty() && shape[0] == n_rows_) {
      if (const at::Tensor part = common_part(weight_of(graph_, value), {}); part.defined())
        value =
            append_placed(graph_, {}, add_weight(graph_, "constant", part), part.sizes().vec(), {});
    }
    // A single row's output has it on the first axis of size 1, if there is one.
    const int64_t first_one = std::ranges::find(shape, 1) - shape.begin();
    if (n_rows_ == 1 && rows_of(value.value) && first_one < std::ssize(shape) &&
        (first_one == 0 || shape[rows_of(value.value)->axis] > 1))
      value = append_placed(graph_, {}, value, shape, {first_one, 1});
    const Type& type = graph_.type(value);
    result_.outputs.push_back(type.rows);
    if (type.rows && !type.has_rows_first()) {
      value = append_resized(graph_, {}, "reshape", append_to_rows(graph_, {}, value),
                             {type.dtype, with_rows(1, type.row_shape()), Layout{}});
    }
    output = value.value;
  }
  graph_ = result_.verdict.kind == Verdict::kSeparate ? prune(graph_) : Graph();
}

}  // namespace dropcast
