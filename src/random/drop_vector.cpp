#include "random/drop_vector.h"

#include <array>
#include <numbers>
#include <span>
#include <utility>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "random/drop_vector.cpp"
#include <hwy/foreach_target.h>
// The next two must follow that one.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Narrow = hn::RebindToUnsigned<Floats>;
using Wide = hn::RepartitionToWide<Narrow>;
using Bits = hn::Vec<Narrow>;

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

/// The four words that Philox gives for each of a vector of elements.
struct VectorWords {
  Bits w0, w1, w2, w3;
};

HWY_INLINE VectorWords philox_vector(Key key, const uint64_t* ids, uint32_t row, uint32_t block) {
  const Wide wide;
  auto a0 = hn::LoadU(wide, ids);
  auto b0 = hn::LoadU(wide, ids + hn::Lanes(wide));
  auto a1 = hn::ShiftRight<32>(a0);
  auto b1 = hn::ShiftRight<32>(b0);
  auto a2 = hn::Set(wide, row);
  auto a3 = hn::Set(wide, block);
  auto b2 = a2;
  auto b3 = a3;
  HWY_NAMESPACE::philox_rounds<VectorLanes>(key, a0, a1, a2, a3);
  HWY_NAMESPACE::philox_rounds<VectorLanes>(key, b0, b1, b2, b3);
  const auto low_halves = [](hn::Vec<Wide> first, hn::Vec<Wide> second) HWY_ATTR {
    return hn::ConcatEven(Narrow(), hn::BitCast(Narrow(), second), hn::BitCast(Narrow(), first));
  };
  return {low_halves(a0, b0), low_halves(a1, b1), low_halves(a2, b2), low_halves(a3, b3)};
}

/// Bit i says whether `keeps(i, bits)`, given sample i's 16 bits in the high half of a lane.
template <typename Keeps>
HWY_INLINE Bits block_bits(const VectorWords& words, const Keeps& keeps) {
  Bits bits = hn::Zero(Narrow());
  const auto add_pair = [&](int sample, Bits word) HWY_ATTR {
    bits = hn::MaskedAddOr(bits, keeps(sample, hn::ShiftLeft<16>(word)), bits,
                           hn::Set(Narrow(), 1U << sample));
    bits = hn::MaskedAddOr(bits, keeps(sample + 1, word), bits, hn::Set(Narrow(), 2U << sample));
  };
  add_pair(0, words.w0);
  add_pair(2, words.w1);
  add_pair(4, words.w2);
  add_pair(6, words.w3);
  return bits;
}

/// Moves a block's bits to their place among those of `samples`.
HWY_INLINE Bits place_bits(Bits bits, int64_t block, Range samples) {
  const auto shift = static_cast<int>(block * kBlockSamples - samples.begin);
  return shift >= 0 ? hn::ShiftLeftSame(bits, shift)
                    : hn::ShiftRightSame(bits, HWY_MIN(-shift, 31));
}

HWY_INLINE Bits independent_bits(Key key, const Drop& drop, uint32_t row, Range samples,
                                 const uint64_t* ids) {
  const Bits threshold = hn::Set(Narrow(), drop.threshold << 16);
  Bits all = hn::Zero(Narrow());
  for (int64_t block = samples.begin / kBlockSamples; block * kBlockSamples < samples.end;
       ++block) {
    const Bits bits =
        block_bits(philox_vector(key, ids, row, block),
                   [&](int /*sample*/, Bits draw) HWY_ATTR { return hn::Ge(draw, threshold); });
    all = hn::Or(all, place_bits(bits, block, samples));
  }
  return all;
}

/// As `keep_bits` in draw.h.
HWY_INLINE Bits stratum_bits(Key key, const Drop& drop, uint32_t row, Range samples,
                             const uint64_t* ids) {
  const Narrow narrow;
  const Bits one = hn::Set(narrow, 1U << 16);
  const int64_t n_per_stratum = drop.stratum / kBlockSamples;
  const uint32_t due = drop.threshold * drop.stratum;
  Bits all = hn::Zero(narrow);
  Bits left = hn::Zero(narrow);  // How many are still to be dropped, times 65536.
  for (int64_t block = samples.begin / drop.stratum * n_per_stratum, within = 0;
       block * kBlockSamples < samples.end;
       ++block, within = within + 1 == n_per_stratum ? 0 : within + 1) {
    if (within == 0) left = hn::Set(narrow, due);
    if (within == 0 && due % kAllBits != 0) {
      const Bits rounding =
          hn::ShiftRight<16>(philox_vector(key, ids, row, block | kSecondStream).w0);
      left = hn::ShiftLeft<16>(hn::ShiftRight<16>(hn::Add(left, rounding)));
    }
    const auto n_remaining = static_cast<uint32_t>(drop.stratum - within * kBlockSamples);
    const Bits bits =
        block_bits(philox_vector(key, ids, row, block), [&](int sample, Bits draw) HWY_ATTR {
          const auto keeps = hn::Ge(
              hn::Mul(hn::ShiftRight<16>(draw), hn::Set(narrow, n_remaining - sample)), left);
          left = hn::IfThenElse(keeps, left, hn::Sub(left, one));
          return keeps;
        });
    all = hn::Or(all, place_bits(bits, block, samples));
  }
  return all;
}

void draw_words(Key key, const Drop& drop, uint32_t row, Range samples, const uint64_t* ids,
                int64_t n, uint32_t* bits) {
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(Narrow()));
  if (drop.threshold == 0 || drop.threshold == kAllBits) {
    std::fill_n(bits, n, drop.threshold == 0 ? ~0U : 0U);
  } else if (drop.stratum == 0) {
    for (int64_t i = 0; i < n; i += n_lanes) {
      hn::StoreU(independent_bits(key, drop, row, samples, ids + i), Narrow(), bits + i);
    }
  } else {
    for (int64_t i = 0; i < n; i += n_lanes) {
      hn::StoreU(stratum_bits(key, drop, row, samples, ids + i), Narrow(), bits + i);
    }
  }
}

/// Giles's approximation of the inverse error function (2011), which is as exact as float32.
void to_normal(float* numbers, int64_t n) {
  const Floats floats;
  const auto of = [&](float x) HWY_ATTR { return hn::Set(floats, x); };
  const auto polynomial = [&](hn::Vec<Floats> x, const std::array<float, 9>& terms) HWY_ATTR {
    auto sum = of(terms[0]);
    for (size_t i = 1; i < terms.size(); ++i) sum = hn::MulAdd(sum, x, of(terms[i]));
    return sum;
  };
  for (int64_t i = 0; i < n; i += hn::MaxLanes(floats)) {
    const auto x = hn::MulSub(hn::LoadNOr(of(0.5F), floats, numbers + i, n - i), of(2), of(1));
    const auto w = hn::Neg(hn::Log(floats, (of(1) - x) * (of(1) + x)));
    auto factor = polynomial(w - of(2.5F), {2.81022636e-08F, 3.43273939e-07F, -3.5233877e-06F,
                                            -4.39150654e-06F, 0.00021858087F, -0.00125372503F,
                                            -0.00417768164F, 0.246640727F, 1.50140941F});
    if (const auto is_tail = hn::Ge(w, of(5)); !hn::AllFalse(floats, is_tail)) {
      factor = hn::IfThenElse(
          is_tail,
          polynomial(hn::Sqrt(w) - of(3),
                     {-0.000200214257F, 0.000100950558F, 0.00134934322F, -0.00367342844F,
                      0.00573950773F, -0.0076224613F, 0.00943887047F, 1.00167406F, 2.83297682F}),
          factor);
    }
    hn::StoreN(factor * x * of(std::numbers::sqrt2_v<float>), floats, numbers + i, n - i);
  }
}

/// For `n` elements of one row. `output` is the place of the first in the tile's first sample.
void uniform_line(const Draw& draw, uint32_t row, const uint64_t* ids, int64_t n, bool is_normal,
                  float* output) {
  const Floats floats;
  const Range samples{draw.first_sample, draw.first_sample + draw.n_samples};
  for (int64_t block = samples.begin / kBlockSamples; block * kBlockSamples < samples.end;
       ++block) {
    for (int64_t i = 0; i < n; i += hn::MaxLanes(floats)) {
      const VectorWords high = philox_vector(draw.key, ids + i, row, block);
      const VectorWords low = philox_vector(draw.key, ids + i, row, block | kSecondStream);
      // Both words have the sample's 16 bits in their high half.
      const auto store = [&](int64_t sample, Bits first, Bits second) HWY_ATTR {
        if (sample < samples.begin || sample >= samples.end) return;
        const Bits bits =
            hn::Or(hn::ShiftLeft<7>(hn::ShiftRight<16>(first)), hn::ShiftRight<25>(second));
        const auto whole = hn::ConvertTo(floats, hn::BitCast(hn::RebindToSigned<Floats>(), bits));
        hn::StoreN(hn::MulAdd(whole, hn::Set(floats, 0x1p-23F), hn::Set(floats, 0x1p-24F)), floats,
                   output + (sample - samples.begin) * draw.n_inner + i, n - i);
      };
      const auto store_pair = [&](int within, Bits first, Bits second) HWY_ATTR {
        store(block * kBlockSamples + within, hn::ShiftLeft<16>(first), hn::ShiftLeft<16>(second));
        store(block * kBlockSamples + within + 1, first, second);
      };
      store_pair(0, high.w0, low.w0);
      store_pair(2, high.w1, low.w1);
      store_pair(4, high.w2, low.w2);
      store_pair(6, high.w3, low.w3);
    }
  }
  for (int64_t sample = 0; is_normal && sample < draw.n_samples; ++sample)
    to_normal(output + sample * draw.n_inner, n);
}

/// Masks `n` elements of one sample, whose bit in each word is `bit`.
HWY_INLINE void apply_bits(const Drop& drop, const uint32_t* bits, uint32_t bit, int64_t n,
                           const float* input, float* output) {
  const Floats floats;
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(floats));
  const auto scale = hn::Set(floats, static_cast<float>(drop.scale));
  const auto kept = hn::Set(floats, static_cast<float>(drop.kept));
  const auto dropped = hn::Set(floats, static_cast<float>(drop.dropped));
  const Bits wanted = hn::Set(Narrow(), bit);
  const auto apply = [&](hn::Vec<Floats> x, int64_t i) HWY_ATTR {
    const auto keeps = hn::RebindMask(floats, hn::TestBit(hn::LoadU(Narrow(), bits + i), wanted));
    return hn::MulAdd(x, hn::IfThenElseZero(keeps, scale), hn::IfThenElse(keeps, kept, dropped));
  };
  int64_t i = 0;
  for (; i + n_lanes <= n; i += n_lanes)
    hn::StoreU(apply(hn::LoadU(floats, input + i), i), floats, output + i);
  if (i < n) hn::StoreN(apply(hn::LoadN(floats, input + i, n - i), i), floats, output + i, n - i);
}

void drop_pieces(const Draw& draw, const Drop& given, Range pieces, const float* input,
                 float* output) {
  const Drop drop = given;  // A copy, which the stores can't alias.
  HWY_ALIGN std::array<uint64_t, kDropPiece + kVectorSlack> ids{};
  HWY_ALIGN std::array<uint32_t, kDropPiece + kVectorSlack> bits{};
  const int64_t n_inner = draw.n_inner;
  const int64_t n_per_outer = ceil_div(n_inner, kDropPiece);
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t outer = piece / n_per_outer;
    const Range inner = Range{0, n_inner}.piece(piece % n_per_outer, kDropPiece);
    fill_ids(draw.ids, outer * n_inner + inner.begin, inner.size(), ids.data());
    for (int64_t row = 0; row < draw.n_rows; ++row) {
      const int64_t line = outer * draw.n_rows + row;
      int64_t offset = line * draw.n_samples * n_inner + inner.begin;
      for (Range word = next_word(draw, draw.first_sample); !word.empty();
           word = next_word(draw, word.end)) {
        draw_words(draw.key, drop, draw.row_id(row), word, ids.data(), inner.size(), bits.data());
        for (int64_t i = 0; i < word.size(); ++i, offset += n_inner) {
          apply_bits(drop, bits.data(), 1U << i, inner.size(),
                     input + (drop.input_is_shared ? line * n_inner + inner.begin : offset),
                     output + offset);
        }
      }
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(draw_words);
HWY_EXPORT(drop_pieces);
HWY_EXPORT(uniform_line);

void fill_ids(const ElementIds& ids, int64_t position, int64_t n, uint64_t* output) {
  const int last = ids.n_axes - 1;
  std::array<int64_t, kMostAxes> coordinates{};
  uint64_t id = ids.at(position);
  for (int axis = last; axis >= 0; position /= ids.sizes[axis--])
    coordinates[axis] = position % ids.sizes[axis];
  for (int64_t done = 0; done < n;) {
    const int64_t n_run = std::min(n - done, ids.sizes[last] - coordinates[last]);
    for (const uint64_t step = ids.steps[last]; uint64_t& entry : std::span(output + done, n_run)) {
      entry = std::exchange(id, id + step);
    }
    done += n_run;
    coordinates[last] += n_run;
    for (int axis = last; axis > 0 && coordinates[axis] == ids.sizes[axis]; --axis) {
      id += ids.steps[axis - 1] - ids.sizes[axis] * ids.steps[axis];
      coordinates[axis] = 0;
      ++coordinates[axis - 1];
    }
  }
}

void draw_bits(Key key, const Drop& drop, uint32_t row, Range samples, const uint64_t* ids,
               int64_t n, uint32_t* bits) {
  HWY_DYNAMIC_DISPATCH(draw_words)(key, drop, row, samples, ids, n, bits);
}

void uniform_vector(const Draw& draw, Range pieces, bool is_normal, float* output) {
  std::array<uint64_t, kDropPiece + kVectorSlack> ids{};
  const int64_t n_across = ceil_div(draw.n_inner, kDropPiece);
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t outer = piece / n_across;
    const Range inner = Range{0, draw.n_inner}.piece(piece % n_across, kDropPiece);
    fill_ids(draw.ids, outer * draw.n_inner + inner.begin, inner.size(), ids.data());
    for (int64_t row = 0; row < draw.n_rows; ++row) {
      HWY_DYNAMIC_DISPATCH(uniform_line)(
          draw, draw.row_id(row), ids.data(), inner.size(), is_normal,
          output + (outer * draw.n_rows + row) * draw.n_samples * draw.n_inner + inner.begin);
    }
  }
}

void drop_vector(const Draw& draw, const Drop& drop, Range pieces, const float* input,
                 float* output) {
  HWY_DYNAMIC_DISPATCH(drop_pieces)(draw, drop, pieces, input, output);
}

}  // namespace dropcast
#endif
