#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "support/range.h"

namespace dropcast {

/// A convolution of stride 1 by Winograd's minimal filtering (Lavin and Gray, 2016), on patches of
/// 6 x 6 pixels. A 3 x 3 kernel gets 4 x 4 outputs from 36 products in place of 144, and a 5 x 5
/// kernel 2 x 2 in place of 100. Images are channels-last, and pairs are height and width.
///
/// A volume has the same patches in each slice, and its kernel's slices are further terms of the
/// sums.
struct Winograd {
  static constexpr int64_t kPatch = 6;
  /// The polynomials are evaluated at 0, at plus and minus these, and at infinity. These round
  /// several times less than the usual 1 and 2.
  static constexpr float kNear = 0.625F;
  static constexpr float kFar = 1.5F;
  static constexpr float kMostRatio = 512;

  int64_t step = 4;  ///< The side of a patch's output.
  int64_t n_inputs = 0;
  int64_t n_outputs = 0;
  std::array<int64_t, 2> input_size{};
  std::array<int64_t, 2> output_size{};
  std::array<int64_t, 2> padding{};
  int64_t kernel_depth = 1;
  int64_t input_depth = 1;
  int64_t depth_padding = 0;
  const float* weights = nullptr;  ///< [36, kernel's depth * inputs, outputs padded to 16]
  const float* bias = nullptr;
  bool has_relu = false;
  /// Set for each image in which one output of a patch is under 1 / `kMostRatio` of another. The
  /// rounding of the large one is in the small one too.
  std::atomic<bool>* is_uneven = nullptr;

  int64_t n_across() const { return ceil_div(output_size[1], step); }
  int64_t n_in_slice() const { return ceil_div(output_size[0], step) * n_across(); }
  /// The patches behind each other, with the padding. The last few start no output.
  int64_t n_deep() const { return input_depth + 2 * depth_padding; }
  int64_t output_depth() const { return n_deep() - kernel_depth + 1; }
  int64_t n_per_image() const { return n_in_slice() * n_deep(); }
};

/// The patches of all images are numbered in order, with the depth changing fastest.
void convolve_patches(const Winograd& layer, Range patches, const float* input, float* output);

}  // namespace dropcast
