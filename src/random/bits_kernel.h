#pragma once

#include "random/draw.h"

namespace dropcast {

/// How one item's bits lie, as `draw_mask_bits` describes it.
struct BitLines {
  int64_t n_columns = 1;
  int64_t n_line_bytes = 1;
  int64_t n_words = 1;
};

/// Queues the kernel on the current stream.
void mask_bits_on_gpu(const Draw& draw, const Drop& drop, const BitLines& lines, void* bits);

}  // namespace dropcast
