#pragma once

#include <optional>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// A label for each axis of a value, as in einsum. Axes with the same label run side by side, and
/// are summed over if the result lacks it.
using Labels = std::vector<int>;

/// The label of an axis that the op reduces, shifts or indexes along.
constexpr int kActedOn = -1;

struct Signature {
  std::vector<Labels> inputs;  ///< One for each of `node.inputs()`.
  std::vector<Labels> outputs;
  bool broadcasts = false;  ///< An axis of size 1 stands for any size.
  /// The inputs that are constant indices which only count along a label, each with that label.
  std::map<size_t, int> counters;
  /// A label along which a result's place depends on the places up to it, as in causal attention.
  int ordered = kActedOn;

  /// Whether the op treats each place along the label alike and on its own.
  bool is_parallel(int label) const;
};

/// The axis that has the label, if any.
std::optional<int64_t> find_label(const Labels& labels, int label);

/// For a node of a canonical graph. Gives nothing for a reshape, and for an op without a rule.
std::optional<Signature> signature_of(const Graph& graph, const Node& node);

/// The same for the ops that take indices.
std::optional<Signature> indexing_signature(const Graph& graph, const Node& node);

/// The labels from `first` on, one for each of `rank` axes.
Labels count_labels(int64_t rank, int64_t first = 0);

/// Where `count` places, which lie as `layout` says in the shape `from`, come to lie when that is
/// reshaped to `to`. There is no answer if they are spread over axes, and several only for 1 place.
std::vector<Layout> follow_reshape(const Shape& from, Layout layout, int64_t count,
                                   const Shape& to);

}  // namespace dropcast
