#pragma once

#include "random/draw.h"
#include "support/range.h"

namespace dropcast {

/// `drop_vector` divides its work into pieces of this many elements of a row.
constexpr int64_t kDropPiece = 512;

inline int64_t n_drop_pieces(const Draw& draw) {
  return draw.n_outer * ceil_div(draw.n_inner, kDropPiece);
}

/// Does what `drop_item` does, with the best vector instructions of this CPU. `drop` must keep
/// something. `output` may be `input`, unless that is shared.
void drop_vector(const Draw& draw, const Drop& drop, Range pieces, const float* input,
                 float* output);

}  // namespace dropcast
