#pragma once

// Finding where an op without a rule puts the rows, by running it on made-up values.

#include <optional>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// How much float32 rounding may make of a difference, relative to the values.
constexpr double kOneOperation = 1e-4;
constexpr double kWholeModel = 2e-3;

/// Whether two tensors hold the same numbers.
bool agree(const at::Tensor& a, const at::Tensor& b, double tolerance = kOneOperation);

/// The layouts under which `joint` is made of `rows`, each of which was computed alone.
std::vector<Layout> find_layouts(const at::Tensor& joint, const Tensors& rows,
                                 double tolerance = kOneOperation);

/// The layouts in which `n_rows` rows could lie along that axis.
std::vector<Layout> possible_layouts(const Shape& shape, int64_t axis, int64_t n_rows);

struct Probe {
  /// One for each result, if each has just one that fits.
  std::vector<Layout> layouts;
  /// Some row came out differently beside others than alone.
  bool has_mixed = false;
};

/// Runs the node on rows alone and in batches, one of them of `n_rows`. Its inputs have the types,
/// rows included, that `graph` gives them.
Probe probe(const Graph& graph, const Node& node, int64_t n_rows, at::Device device);

}  // namespace dropcast
