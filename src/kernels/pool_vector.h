#pragma once

#include <array>
#include <cstdint>

#include "support/range.h"

namespace dropcast {

/// Max-pooling of channels-last images. Pairs are height and width.
struct Pool {
  int64_t n_channels = 0;
  std::array<int64_t, 2> input_size{};
  std::array<int64_t, 2> output_size{};
  std::array<int64_t, 2> window{};
  std::array<int64_t, 2> stride{};
  std::array<int64_t, 2> padding{};
  bool has_relu = false;
};

/// Like ATen's, it passes a NaN on. Unlike it, it does not also work out where each maximum was.
void max_pool(const Pool& pool, Range images, const float* input, float* output);

}  // namespace dropcast
