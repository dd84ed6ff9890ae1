#pragma once

#include <cmath>
#include <vector>

#include "model/graph.h"

namespace dropcast {

/// What some elements of a value are known to lie between.
///
/// One thing is taken for granted: what a model computes from ordinary numbers stays `kOrdinary`.
/// Only its constants are huge, as those are that hide padding from a softmax.
struct Bounds {
  static constexpr double kOrdinary = 1e8;

  double low = -kOrdinary;
  double high = kOrdinary;

  static Bounds exactly(double number) { return {number, number}; }
  static Bounds unknown() { return {-INFINITY, INFINITY}; }
  static Bounds of(const at::Tensor& constant);

  bool is_exact() const { return low == high; }
  bool is_zero() const { return is_exact() && low == 0; }
  bool is_ordinary() const { return low >= -kOrdinary && high <= kOrdinary; }
};

/// Of the results of any op, given those of its `node.inputs()`.
Bounds general_bounds(const Node& node, const std::vector<Bounds>& inputs);

/// The same for a pointwise op, where the inputs' bounds are for the same elements.
Bounds pointwise_bounds(const Graph& graph, const Node& node, const std::vector<Bounds>& inputs);

}  // namespace dropcast
