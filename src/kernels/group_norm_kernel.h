#pragma once

#include "gpu/format.h"

namespace dropcast {

/// Reduces a group norm of x + shift to x * scale + offset, for each channel of each item.
struct GroupScales {
  static constexpr int64_t kPieceLines = 1024;

  const void* x = nullptr;  ///< [items, lines, channels]
  Format format = Format::kFloat;
  int64_t n_items = 0;
  int64_t n_lines = 0;
  int64_t n_channels = 0;
  int64_t n_groups = 1;
  double epsilon = 0;
  const float* shift = nullptr;  ///< [channels], like the next two.
  const float* weight = nullptr;
  const float* bias = nullptr;
  float* pieces = nullptr;  ///< Room for [items, channels, pieces of lines, 2].
  float* scales = nullptr;  ///< [items, channels], like the next one.
  float* offsets = nullptr;
};

/// Queues two kernels on the current stream.
void group_scales_on_gpu(GroupScales work);
/// For float32. It needs no `pieces`.
void group_scales_on_cpu(GroupScales work);

}  // namespace dropcast
