#pragma once

// Finding where a value's rows are, by running a graph on two batches that share some rows.

#include <vector>

#include "model/frame.h"
#include "random/layout.h"

namespace dropcast {

/// `n_rows` rows that are like the examples and differ from one another, as the examples may not.
Tensors make_probe_rows(const Tensors& examples, int64_t n_rows);

/// Whether two tensors hold the same numbers, to the rounding of one operation.
bool agree(const at::Tensor& a, const at::Tensor& b);

/// The axis along which `large` has `n_large` rows where `small` has `n_small`, if the shapes
/// differ in nothing else.
std::optional<int64_t> find_row_axis(const at::Tensor& small, int64_t n_small,
                                     const at::Tensor& large, int64_t n_large);

/// Which rows of a batch of `n_large` make up a smaller batch.
struct RowPick {
  at::Tensor positions;
  int64_t n_large = 0;

  at::Tensor from(const at::Tensor& large, RowLayout layout) const;
  /// The layouts under which `small` is this pick from `large`, rows-first before others.
  std::vector<RowLayout> find_layouts(const at::Tensor& small, const at::Tensor& large) const;
  /// Gives `small` the very numbers of `large`, so that rounding does not add up along the graph.
  void align(const at::Tensor& small, const at::Tensor& large, RowLayout layout) const;
};

/// Whether the content of the node's arguments decides the shape of its results.
bool shapes_by_content(const Node& node, const Frame& frame);

/// The values whose content, and not only whose shape, the node reads.
std::vector<ValueId> content_inputs(const Node& node);

}  // namespace dropcast
