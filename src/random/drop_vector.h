#pragma once

// Masks on the CPU, with the best vector instructions that it has.

#include <cstdint>

#include "random/draw.h"
#include "support/range.h"

namespace dropcast {

/// Arrays of ids and of bits must have room for this many entries past their end.
constexpr int64_t kVectorSlack = 64;
/// `draw_bits` takes this many samples at most.
constexpr int64_t kWordSamples = 32;
/// `drop_vector` divides its work into pieces of this many elements of a row.
constexpr int64_t kDropPiece = 512;

inline int64_t n_drop_pieces(const Draw& draw) {
  return draw.n_outer * ceil_div(draw.n_inner, kDropPiece);
}

/// The next samples from `sample` on that one call of `draw_bits` should take.
inline Range next_word(const Draw& draw, int64_t sample) {
  return Range{sample, (sample / kWordSamples + 1) * kWordSamples}.overlap(
      {sample, draw.first_sample + draw.n_samples});
}

/// Writes the ids of `n` elements of a row, from `position` on.
void fill_ids(const ElementIds& ids, int64_t position, int64_t n, uint64_t* output);

/// For each of `n` elements, sets bit i of its word if sample `samples.begin + i` keeps it.
void draw_bits(Key key, const Drop& drop, uint32_t row, Range samples, const uint64_t* ids,
               int64_t n, uint32_t* bits);

/// Does what `uniform_item` does, in the same pieces as the next.
/// With `is_normal`, it writes each number's normal quantile.
void uniform_vector(const Draw& draw, Range pieces, bool is_normal, float* output);

/// Does what `drop_item` does. `output` may be `input`, unless that is shared.
void drop_vector(const Draw& draw, const Drop& drop, Range pieces, const float* input,
                 float* output);

}  // namespace dropcast
