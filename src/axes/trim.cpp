// The invariant: cut to any length that holds a row's own, each value that has the length is the
// start of what it is at the full length, and each other value is the same. That needs only what is
// known of the elements that are cut off.

#include "axes/trim.h"

#include <algorithm>
#include <set>

#include "axes/bounds.h"
#include "axes/signature.h"
#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// Shorter rows have too little to cut.
constexpr int64_t kLeastFullLength = 8;

/// One of a value's lengths.
struct Length {
  Layout layout;
  Bounds tail;  ///< Of the elements at a row's padding.
  Bounds last;  ///< Of those at the last place before it.

  /// Whether a softmax gives the padding exactly nothing, also beside ordinary scores.
  bool is_hidden() const {
    return tail.high == -INFINITY || (tail.high <= -5 * Bounds::kOrdinary && last.is_ordinary());
  }
};

struct Knowledge {
  Bounds all;
  std::vector<Length> lengths;
  /// If the last two axes are as long as the rows, as in attention that is written out: its `tail`
  /// is of the elements above the diagonal, and its `last` of those on it.
  std::optional<Length> future;
};

class Trimmer {
 public:
  Trimmer(const Graph& graph, Trimming trimming)
      : source_(graph),
        links_(graph),
        known_(graph.n_values()),
        graph_(graph.without_nodes()),
        trimming_(std::move(trimming)) {
    graph_.full_length = trimming_.full_length;
    for (size_t i = 0; i < graph.inputs.size(); ++i) {
      const Shape& shape = graph.types[graph.inputs[i]].shape;
      if (shape.size() < 2 || shape[1] != trimming_.full_length) continue;
      Length length{{1, 1}};
      if (i == trimming_.marker) length.tail = Bounds::exactly(trimming_.padding);
      if (i == trimming_.marker && trimming_.needs_ones) length.last = Bounds::exactly(1);
      add_length(graph.inputs[i], length);
      trimming_.inputs.push_back(i);
    }
  }

  std::optional<TrimmedGraph> trim(bool ignores_padding) {
    if (!std::ranges::all_of(source_.nodes, [&](const Node& node) { return visit(node); }))
      return std::nullopt;
    for (size_t i = 0; i < graph_.outputs.size(); ++i) {
      const Type& type = graph_.types[graph_.outputs[i]];
      if (type.lengths.empty()) continue;
      if (!ignores_padding || type.lengths.size() > 1 || !is_whole_axis(type, 1))
        return std::nullopt;
      trimming_.outputs.push_back(i);
    }
    // An input marks padding only if the model takes it so.
    return has_used_marker_ ? std::optional(TrimmedGraph{graph_, trimming_}) : std::nullopt;
  }

 private:
  void add_length(ValueId value, const Length& length) {
    known_[value].lengths.push_back(length);
    graph_.types[value].add_length(length.layout);
  }

  const Length* length_on(ValueId value, std::optional<int64_t> axis) const {
    const auto& lengths = known_[value].lengths;
    const auto found = std::ranges::find_if(
        lengths, [&](const Length& length) { return length.layout.axis == axis; });
    return found == lengths.end() ? nullptr : &*found;
  }

  Bounds bounds_of(ValueId value) const {
    const at::Tensor weight = weight_of(source_, Operand::of(value));
    return weight.defined() ? Bounds::of(weight) : known_[value].all;
  }

  bool is_square(const Type& type) const {
    return type.rank() >= 2 && type.shape.end()[-1] == trimming_.full_length &&
           type.shape.end()[-2] == trimming_.full_length;
  }

  Length future_of(ValueId value) const {
    const at::Tensor weight = weight_of(source_, Operand::of(value));
    if (!weight.defined() || !is_square(source_.types[value]))
      return known_[value].future.value_or(Length{{}, bounds_of(value), bounds_of(value)});
    const at::Tensor is_later =
        weight.new_ones({weight.size(-1), weight.size(-1)}, at::kBool).triu(1);
    return {{}, Bounds::of(weight.masked_select(is_later)), Bounds::of(weight.diagonal(0, -2, -1))};
  }

  void follow_future(const Node& node) {
    if (family_of(node) != Family::kPointwise || !is_square(source_.type(node))) return;
    const std::vector<Length> inputs =
        collect(node.inputs(), [&](ValueId value) { return future_of(value); });
    known_[node.output()].future = {{},
                                    combine(node, collect(inputs, &Length::tail)),
                                    combine(node, collect(inputs, &Length::last))};
  }

  /// If `axis` is the last of two that are both cut, what is known of the places that each line
  /// has after its own. Those that are cut off are among them.
  std::optional<Length> future_along(ValueId value, std::optional<int64_t> axis) const {
    const Type& type = graph_.types[value];
    const bool is_cut = axis == type.rank() - 1 && is_square(type) &&
                        is_whole_axis(type, type.rank() - 2) &&
                        is_whole_axis(type, type.rank() - 1);
    return is_cut ? known_[value].future : std::nullopt;
  }

  bool is_whole_axis(const Type& type, int64_t axis) const {
    return type.length_on(axis) != nullptr && type.shape[axis] == trimming_.full_length &&
           !(type.rows && type.rows->axis == axis);
  }

  bool visit(const Node& node) {
    const std::vector<ValueId> inputs = node.inputs();
    const bool has_length =
        std::ranges::any_of(inputs, [&](ValueId value) { return !known_[value].lengths.empty(); });
    // A layer's weights are no masks, and would take long to read.
    const bool is_layer = family_of(node) != Family::kPointwise &&
                          (node.find_arg("weight") || node.find_arg("params"));
    const Bounds all =
        combine(node, is_layer ? std::vector{known_[inputs[0]].all}
                               : collect(inputs, [&](ValueId value) { return bounds_of(value); }));
    for (const ValueId value : node.outputs) known_[value].all = all;
    follow_future(node);
    Node trimmed = node;
    if (has_length && !(node.is("reshape") ? follow(node) : follow_labels(trimmed))) return false;
    if (node.is_any({"reshape", "expand"}))
      trimmed.args[1] = sizes_of(graph_.type(node), graph_.full_length);
    if (node.site && !keeps_masks(graph_.type(node))) return false;
    graph_.nodes.push_back(trimmed);
    return true;
  }

  /// A mask depends on an element's coordinates, and on where the rows are.
  static bool keeps_masks(const Type& type) {
    return std::ranges::all_of(type.lengths, [&](Layout length) {
      return length.before == 1 &&
             (!type.rows || type.rows->axis != length.axis || type.rows->before == 1);
    });
  }

  Bounds combine(const Node& node, const std::vector<Bounds>& inputs) const {
    if (is_view(node) && !inputs.empty()) return inputs[0];
    return family_of(node) == Family::kPointwise ? pointwise_bounds(source_, node, inputs)
                                                 : general_bounds(node, inputs);
  }

  bool follow(const Node& reshape) {
    const Type& given = source_.type(reshape.args[0]);
    for (Length length : known_[reshape.args[0].value].lengths) {
      const std::vector<Layout> layouts = follow_reshape(
          given.shape, length.layout, trimming_.full_length, source_.type(reshape).shape);
      if (layouts.empty() || length_on(reshape.output(), layouts[0].axis) != nullptr) return false;
      length.layout = layouts[0];
      add_length(reshape.output(), length);
    }
    return true;
  }

  bool follow_labels(Node& node) {
    const auto signature = signature_of(source_, node);
    if (!signature) return false;
    const std::vector<ValueId> inputs = node.inputs();
    std::map<int, int64_t> befores;
    for (size_t i = 0; i < inputs.size(); ++i) {
      for (const Length& length : known_[inputs[i]].lengths) {
        const int label = signature->inputs[i][length.layout.axis];
        if (label == kActedOn) {
          if (!act_along(node, length)) return false;
        } else if (befores.try_emplace(label, length.layout.before).first->second !=
                   length.layout.before) {
          return false;
        }
      }
    }
    const bool has_ordered_length = befores.contains(signature->ordered);
    const Node whole = node;
    return std::ranges::all_of(befores, [&](const std::pair<int, int64_t>& entry) {
      const auto [label, before] = entry;
      const bool is_kept = find_label(signature->outputs[0], label).has_value();
      return (is_kept ? keep(whole, *signature, label, before)
                      : has_ordered_length || sums_nothing(whole, *signature, label)) &&
             (before == 1 || is_kept) && cut_others(node, whole, *signature, label, before);
    });
  }

  /// The op reads along the length of its first input.
  bool act_along(const Node& node, const Length& length) {
    if (node.inputs().size() != 1 || !is_whole_axis(graph_.type(node.args[0]), length.layout.axis))
      return false;
    if (node.is("slice")) {
      trimming_.least_length = std::max(trimming_.least_length, node.arg("end").constant.toInt());
      return 2 * trimming_.least_length <= trimming_.full_length;
    }
    const bool is_softmax = node.is_any({"softmax", "_safe_softmax"});
    const std::optional<Length> future = future_along(node.args[0].value, length.layout.axis);
    if (is_softmax && !length.is_hidden() && future && future->is_hidden()) {
      add_length(node.output(), {length.layout});
      known_[node.output()].future = {{}, Bounds::exactly(0)};
      return true;
    }
    has_used_marker_ = true;
    if (is_softmax) {
      add_length(node.output(), {length.layout, Bounds::exactly(0)});
      return length.is_hidden();
    }
    if (node.is("amax")) return length.tail.high <= length.last.low;
    return node.is_any({"sum", "any"}) && length.tail.is_zero();
  }

  /// Whether the padding adds nothing to a product or to attention, which sum over the label.
  bool sums_nothing(const Node& node, const Signature& signature, int label) {
    const std::vector<ValueId> inputs = node.inputs();
    const std::optional<Length> future =
        future_along(inputs[0], find_label(signature.inputs[0], label));
    if (node.is("matmul") && future && future->tail.is_zero()) return true;
    has_used_marker_ = true;
    const auto length_of = [&](size_t i) {
      return length_on(inputs[i], find_label(signature.inputs[i], label));
    };
    if (node.find_arg("is_causal")) {
      const Length* mask = inputs.size() > 3 ? length_of(3) : nullptr;
      return mask != nullptr && (source_.types[inputs[3]].dtype == at::kBool ? mask->tail.is_zero()
                                                                             : mask->is_hidden());
    }
    // A product with weights along the axis shows that to be features, whose zeros are no padding.
    bool has_zeros = false;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (!find_label(signature.inputs[i], label)) continue;
      if (length_of(i) == nullptr) return false;
      has_zeros |= length_of(i)->tail.is_zero();
    }
    return has_zeros && family_of(node) == Family::kProduct;
  }

  /// Gives the results the length, with what is known of its end.
  bool keep(const Node& node, const Signature& signature, int label, int64_t before) {
    const std::vector<ValueId> inputs = node.inputs();
    const auto at_end = [&](Bounds Length::* part) {
      if (!is_view(node) && family_of(node) != Family::kPointwise) return known_[node.output()].all;
      std::vector<Bounds> bounds;
      for (size_t i = 0; i < inputs.size(); ++i) {
        const Length* length = length_on(inputs[i], find_label(signature.inputs[i], label));
        bounds.push_back(length != nullptr ? length->*part : bounds_of(inputs[i]));
      }
      return combine(node, bounds);
    };
    Length length{{0, before}, at_end(&Length::tail), at_end(&Length::last)};
    read_marker(node, length);
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      const auto axis = find_label(signature.outputs[i], label);
      // A recurrent layer's last state has seen the padding.
      if (!axis && links_.is_used(node.outputs[i])) return false;
      if (!axis) continue;
      if (label == signature.ordered &&
          source_.types[node.outputs[i]].shape[*axis] != trimming_.full_length)
        return false;
      length.layout.axis = *axis;
      add_length(node.outputs[i], length);
    }
    return true;
  }

  /// What bounds can't say: the last place is no padding, and the padding has an embedding of its
  /// own.
  void read_marker(const Node& node, Length& length) const {
    const ValueId marker = source_.inputs[trimming_.marker];
    if (node.is_any({"eq", "ne"}) && node.args[0].value == marker &&
        node.args[1].number() == trimming_.padding)
      length.last = Bounds::exactly(node.is("ne") ? 1 : 0);
    if (!node.is("embedding") || node.args[1].value != marker) return;
    const at::Tensor table = weight_of(source_, node.args[0]);
    const auto id = static_cast<int64_t>(trimming_.padding);
    if (table.defined() && id >= 0 && id < table.size(0)) length.tail = Bounds::of(table[id]);
  }

  /// Cuts the operands that run beside the length and are still whole, such as position embeddings.
  bool cut_others(Node& node, const Node& whole, const Signature& signature, int label,
                  int64_t before) {
    const std::vector<ValueId> inputs = whole.inputs();
    bool is_possible = true;
    size_t i = 0;
    node.for_each_operand([&](Operand& operand) {
      if (!operand.is_value()) return;
      const auto axis = find_label(signature.inputs[i], label);
      const bool is_cut = length_on(inputs[i++], axis) != nullptr;
      Type type = graph_.type(operand);
      if (!axis || is_cut || type.shape[*axis] == 1) return;
      is_possible &= before == 1 && !(type.rows && type.rows->axis == *axis);
      type.add_length({*axis, 1});
      const Extent end{type.shape[*axis] / trimming_.full_length, false, true};
      operand = graph_.append(whole, aten_op("slice.Tensor"),
                              {operand, number(*axis), number(0), Operand::of(end)}, type);
    });
    return is_possible;
  }

  const Graph& source_;
  Links links_;
  std::vector<Knowledge> known_;
  Graph graph_;
  Trimming trimming_;
  bool has_used_marker_ = false;
};

/// The ways in which that input could mark the padding.
std::vector<Trimming> list_markers(const Graph& graph, size_t input) {
  const Shape& shape = graph.types[graph.inputs[input]].shape;
  if (shape.size() != 2 || shape[1] < kLeastFullLength) return {};
  std::set<double> paddings{0};
  for (const Node& node : graph.nodes) {
    if (node.is_any({"eq", "ne"}) && node.args[0].value == graph.inputs[input] &&
        node.args[1].number())
      paddings.insert(*node.args[1].number());
  }
  std::vector<Trimming> markers =
      collect(paddings, [&](double padding) { return Trimming{shape[1], 1, input, padding}; });
  markers.push_back({shape[1], 1, input, 0, true});
  return markers;
}

}  // namespace

std::optional<TrimmedGraph> trim_padding(const Graph& graph, bool ignores_padding) {
  for (size_t input = 0; input < graph.inputs.size(); ++input) {
    for (const Trimming& marker : list_markers(graph, input)) {
      if (auto trimmed = Trimmer(graph, marker).trim(ignores_padding)) return trimmed;
    }
  }
  return std::nullopt;
}

}  // namespace dropcast
