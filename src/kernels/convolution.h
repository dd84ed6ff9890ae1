#pragma once

#include <array>
#include <optional>

#include "support/tensors.h"

namespace dropcast {

/// Height and width.
using Pair = std::array<int64_t, 2>;

/// From a list of one size or two.
inline std::optional<Pair> as_pair(const std::optional<Shape>& sizes) {
  if (!sizes || sizes->empty() || sizes->size() > 2) return std::nullopt;
  return Pair{sizes->front(), sizes->back()};
}

/// A 2D convolution with constant weights. For Winograd's method it may have a depth too, with a
/// stride and a dilation of 1.
struct Convolution {
  at::Tensor weight;
  at::Tensor bias;
  Pair stride{};
  Pair padding{};
  Pair dilation{};
  int64_t n_groups = 1;
  bool has_relu = false;
  int64_t depth_padding = 0;

  bool is_volume() const { return weight.dim() == 5; }
  Pair kernel() const { return {weight.size(-2), weight.size(-1)}; }
  Pair output_size(const at::Tensor& input) const {
    const auto size = [&](int axis) {
      return (input.size(axis - 2) + 2 * padding[axis] - dilation[axis] * (kernel()[axis] - 1) -
              1) /
                 stride[axis] +
             1;
    };
    return {size(0), size(1)};
  }
};

}  // namespace dropcast
