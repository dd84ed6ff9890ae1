#pragma once

#include <optional>
#include <vector>

#include "model/graph.h"
#include "random/layout.h"

namespace dropcast {

/// What probing shows about one value.
struct Fact {
  bool is_tensor = false;
  Shape shape;  ///< In a batch of `Facts::n_rows`.
  at::ScalarType dtype = at::kFloat;
  std::optional<RowLayout> layout;
  /// Whether no other layout fits, as one may where all rows are alike.
  bool is_layout_certain = false;
  bool grows = false;     ///< It is larger in a larger batch.
  bool on_input = false;  ///< Its content depends on the input's.
  bool on_site = false;   ///< Its content depends on a draw.
  bool has_data_shape = false;
  /// For a number that the data has no part in: its value, or else its multiple of the batch size.
  c10::IValue constant;
  std::optional<int64_t> per_row;
  /// The first node on the way here whose result is not made of separate rows.
  const Node* mixer = nullptr;

  int64_t numel() const { return is_tensor ? c10::multiply_integers(shape) : 0; }
  int64_t n_bytes() const { return numel() * static_cast<int64_t>(c10::elementSize(dtype)); }
};

struct Facts {
  std::vector<Fact> values;
  int64_t n_rows = 0;
  bool takes_one_row = true;

  /// Empty for a constant, or for a value that was added after probing.
  const Fact& operator[](ValueId value) const;
};

/// Runs a graph without mutation on batches of different sizes, all multiples of `row_multiple`,
/// and compares them value by value. A model that mixes rows is refused, naming the node.
Facts probe(const Graph& graph, const Tensors& examples, int64_t row_multiple, at::Device device);

}  // namespace dropcast
