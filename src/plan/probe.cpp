#include "plan/probe.h"

#include <algorithm>

#include "plan/compare.h"
#include "plan/site.h"
#include "support/errors.h"

namespace dropcast {
namespace {

[[noreturn]] void refuse_mixing(const Node& node) {
  refuse(
      "{} mixes rows, so a row's result would depend on the others in its batch. Every row must "
      "be computed on its own, and come out along one axis",
      node.label());
}

class Prober {
 public:
  Prober(const Graph& graph, const Tensors& rows, int64_t unit, at::Device device)
      : pick_{(3 * unit - 1 - 2 * at::arange(2 * unit)).remainder(3 * unit), 3 * unit},
        large_(graph, rows, {device, 3 * unit}),
        small_(graph, pick_rows(rows, pick_.positions.to(device)), {device, 2 * unit}),
        single_(graph, clone(take_rows(rows, {0, 1})), {device, 1}),
        facts_{std::vector<Fact>(graph.n_values), 2 * unit, unit == 1} {
    for (const auto& entry : graph.weights) describe(entry.first, facts_.values[entry.first]);
    for (const ValueId input : graph.inputs) {
      Fact& fact = facts_.values[input];
      describe(input, fact);
      fact.layout = RowLayout{};
      fact.on_input = fact.is_layout_certain = true;
    }
    const Lifetimes lifetimes = find_lifetimes(graph);
    for (size_t i = 0; i < graph.nodes.size(); ++i) {
      visit(graph.nodes[i]);
      for (Frame* frame : {&large_, &small_, &single_}) frame->release(lifetimes[i]);
    }
  }

  const Facts& facts() const { return facts_; }

 private:
  void visit(const Node& node) {
    large_.step(node);
    small_.step(node);
    const Fact inherited = inherit(node);
    for (const ValueId value : node.outputs) {
      Fact& fact = facts_.values[value] = inherited;
      describe(value, fact);
      if (fact.is_tensor) {
        find_layout(value, fact);
      } else if (!fact.on_input && !fact.on_site) {
        describe_number(value, fact);
      }
      if (fact.layout) {
        fact.has_data_shape = false;
        if (!is_summary(fact.mixer)) fact.mixer = nullptr;
      } else if (!is_summary(fact.mixer) && fact.on_input && !fact.has_data_shape &&
                 (fact.mixer == nullptr || is_summary(&node))) {
        fact.mixer = &node;
      }
    }
    if (facts_.takes_one_row) facts_.takes_one_row = runs_on_one_row(node);
  }

  /// A node that reduces all rows to one tensor mixes them, whatever the probe's numbers show.
  bool is_summary(const Node* node) const {
    return node != nullptr && facts_[node->output()].numel() > 0 && !facts_[node->output()].grows;
  }

  Fact inherit(const Node& node) const {
    Fact fact;
    fact.on_site = is_site(node);
    for (const ValueId value : content_inputs(node)) {
      const Fact& input = facts_[value];
      fact.on_input |= input.on_input;
      fact.on_site |= input.on_site;
      if (fact.mixer == nullptr || is_summary(input.mixer)) {
        fact.mixer = input.mixer != nullptr ? input.mixer : fact.mixer;
      }
    }
    fact.has_data_shape = fact.on_input && shapes_by_content(node, small_);
    for (const ValueId value : node.inputs()) fact.has_data_shape |= facts_[value].has_data_shape;
    fact.on_input |= fact.has_data_shape;
    return fact;
  }

  void describe(ValueId value, Fact& fact) const {
    fact.is_tensor = small_[value].isTensor() && small_[value].toTensor().defined();
    if (!fact.is_tensor) return;
    const at::Tensor& tensor = small_[value].toTensor();
    fact.shape = tensor.sizes().vec();
    fact.dtype = tensor.scalar_type();
    fact.grows = tensor.sizes() != large_[value].toTensor().sizes();
  }

  void describe_number(ValueId value, Fact& fact) const {
    const c10::IValue& small = small_[value];
    const c10::IValue& large = large_[value];
    if (small.isInt() && small.toInt() != 0 && small.toInt() % facts_.n_rows == 0 &&
        small.toInt() / facts_.n_rows * pick_.n_large == large.toInt()) {
      fact.per_row = small.toInt() / facts_.n_rows;
    } else if (small.isScalar() && small == large) {
      fact.constant = small;
    }
  }

  void find_layout(ValueId value, Fact& fact) {
    const at::Tensor& small = small_[value].toTensor();
    const at::Tensor& large = large_[value].toTensor();
    const std::vector<RowLayout> layouts = pick_.find_layouts(small, large);
    if (layouts.empty()) return;
    fact.layout = layouts[0];
    fact.is_layout_certain = layouts.size() == 1;
    pick_.align(small, large, layouts[0]);
  }

  /// Export takes a dynamic size to be at least 2, so `squeeze()` may differ on one row.
  bool runs_on_one_row(const Node& node) {
    try {
      single_.step(node);
    } catch (const InputError&) {
      return false;
    }
    return std::ranges::all_of(node.outputs, [&](ValueId value) {
      const Fact& fact = facts_[value];
      if (!fact.is_tensor) return fact.constant.isNone() || single_[value] == fact.constant;
      Shape shape = fact.shape;
      if (fact.layout) shape[fact.layout->axis] /= facts_.n_rows;
      return (fact.grows && !fact.layout) || single_[value].toTensor().sizes() == shape;
    });
  }

  RowPick pick_;
  Frame large_;
  Frame small_;
  Frame single_;
  Facts facts_;
};

}  // namespace

const Fact& Facts::operator[](ValueId value) const {
  static const Fact unknown;
  return value >= 0 && value < std::ssize(values) ? values[value] : unknown;
}

Facts probe(const Graph& graph, const Tensors& examples, int64_t row_multiple, at::Device device) {
  Facts facts =
      Prober(graph, make_probe_rows(examples, 3 * row_multiple), row_multiple, device).facts();
  for (const ValueId output : graph.outputs) {
    if (facts[output].mixer != nullptr) refuse_mixing(*facts[output].mixer);
    if (!facts[output].layout) {
      refuse(
          "an output of the model, of shape {} for {} rows, does not have one entry for each "
          "row. Choose another with --output",
          shape_text(facts[output].shape), facts.n_rows);
    }
  }
  for (const Node& node : graph.nodes) {
    if (!is_site(node)) continue;
    const Fact& fact = facts[node.output()];
    if (fact.layout || !(fact.grows || fact.on_input)) continue;
    if (fact.mixer != nullptr) refuse_mixing(*fact.mixer);
    refuse(
        "the site {} acts on a value whose rows can't be told apart, so its masks would depend "
        "on the batch. Turn it off with --skip-sites",
        site_of(node)->name);
  }
  for (Fact& fact : facts.values) fact.mixer = nullptr;
  return facts;
}

}  // namespace dropcast
