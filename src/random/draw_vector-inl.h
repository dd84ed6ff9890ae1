// Philox on vectors. Highway includes this file once for each instruction set.

#if defined(DROPCAST_DRAW_VECTOR_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef DROPCAST_DRAW_VECTOR_INL_H
#undef DROPCAST_DRAW_VECTOR_INL_H
#else
#define DROPCAST_DRAW_VECTOR_INL_H
#endif

#include <hwy/highway.h>

#include "random/draw.h"

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Narrow = hn::RebindToUnsigned<Floats>;
using Wide = hn::RepartitionToWide<Narrow>;

struct VectorLanes {
  using Word = hn::Vec<Wide>;
  static HWY_INLINE Word multiply(Word word, uint32_t factor) {
    return hn::MulEven(hn::BitCast(Narrow(), word), hn::Set(Narrow(), factor));
  }
  static HWY_INLINE Word mix(Word product, Word word, uint32_t key) {
    return hn::Xor3(hn::ShiftRight<32>(product), word, hn::BitCast(Wide(), hn::Set(Narrow(), key)));
  }
};

#define DROPCAST_PHILOX_INLINE HWY_INLINE
#include "random/philox_rounds.inc"
#undef DROPCAST_PHILOX_INLINE

HWY_INLINE hn::Vec<Narrow> low_halves(hn::Vec<Wide> first, hn::Vec<Wide> second) {
  return hn::ConcatEven(Narrow(), hn::BitCast(Narrow(), second), hn::BitCast(Narrow(), first));
}

/// Draws for one vector of elements and calls `use(sample_in_block, keep)` for each sample.
/// `threshold` is from `vector_threshold`.
template <typename Use>
HWY_INLINE void for_each_mask(Key key, const uint64_t* ids, uint32_t row, uint32_t block,
                              hn::Vec<Narrow> threshold, const Use& use) {
  const Wide wide;
  auto a0 = hn::LoadU(wide, ids);
  auto b0 = hn::LoadU(wide, ids + hn::Lanes(wide));
  auto a1 = hn::ShiftRight<32>(a0);
  auto b1 = hn::ShiftRight<32>(b0);
  auto a2 = hn::Set(wide, row);
  auto a3 = hn::Set(wide, block);
  auto b2 = a2;
  auto b3 = a3;
  philox_rounds<VectorLanes>(key, a0, a1, a2, a3);
  philox_rounds<VectorLanes>(key, b0, b1, b2, b3);
  const auto use_pair = [&](int sample, hn::Vec<Narrow> word) HWY_ATTR {
    use(sample, hn::RebindMask(Floats(), hn::Ge(hn::ShiftLeft<16>(word), threshold)));
    use(sample + 1, hn::RebindMask(Floats(), hn::Ge(word, threshold)));
  };
  use_pair(0, low_halves(a0, b0));
  use_pair(2, low_halves(a1, b1));
  use_pair(4, low_halves(a2, b2));
  use_pair(6, low_halves(a3, b3));
}

/// `drop` must keep something: a threshold of 65536 does not fit.
HWY_INLINE hn::Vec<Narrow> vector_threshold(const Drop& drop) {
  return hn::Set(Narrow(), drop.threshold << 16);
}

/// Writes the ids of `n` elements of a row, from `position` on.
HWY_INLINE void fill_ids(const ElementIds& ids, int64_t position, int64_t n, uint64_t* output) {
  const int64_t run_length = ids.sizes[ids.n_axes - 1];
  const uint64_t step = ids.steps[ids.n_axes - 1];
  for (int64_t done = 0; done < n;) {
    const int64_t n_run = HWY_MIN(n - done, run_length - (position + done) % run_length);
    const uint64_t first = ids.at(position + done);
    for (int64_t i = 0; i < n_run; ++i) output[done + i] = first + i * step;
    done += n_run;
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
