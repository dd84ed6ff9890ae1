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

constexpr int64_t kLanes = hn::MaxLanes(Narrow());
/// The vectors of elements that are drawn for at once, which is as many as the registers hold.
constexpr int kWays = kLanes == 16 ? 2 : 1;
template <typename T>
using Ways = std::array<T, kWays>;

/// Each round waits for the one before, so several vectors go through them side by side.
struct VectorLanes {
  using Word = std::array<hn::Vec<Wide>, 2 * kWays>;

  static HWY_INLINE Word multiply(Word word, uint32_t factor) {
    for (auto& part : word)
      part = hn::MulEven(hn::BitCast(Narrow(), part), hn::Set(Narrow(), factor));
    return word;
  }
  static HWY_INLINE Word mix(const Word& product, Word word, uint32_t key) {
    const auto keys = hn::BitCast(Wide(), hn::Set(Narrow(), key));
    for (size_t i = 0; i < word.size(); ++i)
      word[i] = hn::Xor3(hn::ShiftRight<32>(product[i]), word[i], keys);
    return word;
  }
};

#define DROPCAST_PHILOX_INLINE HWY_INLINE
#include "random/philox_rounds.inc"
#undef DROPCAST_PHILOX_INLINE

/// The four words that Philox gives for each of a vector of elements.
using VectorWords = std::array<Bits, 4>;

HWY_INLINE Ways<VectorWords> philox_vector(Key key, const uint64_t* ids, uint32_t row,
                                           uint32_t block) {
  const Wide wide;
  std::array<VectorLanes::Word, 4> c;  // NOLINT(*-member-init)
  for (int i = 0; i < 2 * kWays; ++i) {
    c[0][i] = hn::LoadU(wide, ids + i * hn::Lanes(wide));
    c[1][i] = hn::ShiftRight<32>(c[0][i]);
    c[2][i] = hn::Set(wide, row);
    c[3][i] = hn::Set(wide, block);
  }
  HWY_NAMESPACE::philox_rounds<VectorLanes>(key, c[0], c[1], c[2], c[3]);
  Ways<VectorWords> words;  // NOLINT(*-member-init)
  for (int way = 0; way < kWays; ++way) {
    const auto low_halves = [way](const VectorLanes::Word& word) HWY_ATTR {
      return hn::ConcatEven(Narrow(), hn::BitCast(Narrow(), word[2 * way + 1]),
                            hn::BitCast(Narrow(), word[2 * way]));
    };
    words[way] = {low_halves(c[0]), low_halves(c[1]), low_halves(c[2]), low_halves(c[3])};
  }
  return words;
}

/// Bit i says whether `keeps(way, i, bits)`, given sample i's 16 bits in the high half of a lane.
template <typename Keeps>
HWY_INLINE Ways<Bits> block_bits(const Ways<VectorWords>& words, const Keeps& keeps) {
  Ways<Bits> bits;  // NOLINT(*-member-init)
  bits.fill(hn::Zero(Narrow()));
  HWY_UNROLL(8)
  for (int sample = 0; sample < kBlockSamples; ++sample) {
    for (int way = 0; way < kWays; ++way) {
      const Bits word = words[way][sample / 2];
      const auto is_kept = keeps(way, sample, sample % 2 == 0 ? hn::ShiftLeft<16>(word) : word);
      bits[way] = hn::MaskedAddOr(bits[way], is_kept, bits[way], hn::Set(Narrow(), 1U << sample));
    }
  }
  return bits;
}

/// Adds a block's bits in their place among those of `samples`.
HWY_INLINE void place_bits(const Ways<Bits>& bits, int64_t block, Range samples, Ways<Bits>& all) {
  const auto shift = static_cast<int>(block * kBlockSamples - samples.begin);
  for (int way = 0; way < kWays; ++way) {
    all[way] = hn::Or(all[way], shift >= 0 ? hn::ShiftLeftSame(bits[way], shift)
                                           : hn::ShiftRightSame(bits[way], HWY_MIN(-shift, 31)));
  }
}

HWY_INLINE void independent_bits(Key key, const Drop& drop, uint32_t row, Range samples,
                                 const uint64_t* ids, Ways<Bits>& all) {
  const Bits threshold = hn::Set(Narrow(), drop.threshold << 16);
  const auto keeps = [&](int /*way*/, int /*sample*/, Bits draw)
                         HWY_ATTR { return hn::Ge(draw, threshold); };
  for (int64_t block = samples.begin / kBlockSamples; block * kBlockSamples < samples.end; ++block)
    place_bits(block_bits(philox_vector(key, ids, row, block), keeps), block, samples, all);
}

/// As `keep_bits` in draw.h.
HWY_INLINE void stratum_bits(Key key, const Drop& drop, uint32_t row, Range samples,
                             const uint64_t* ids, Ways<Bits>& all) {
  const Narrow narrow;
  const Bits one = hn::Set(narrow, 1U << 16);
  const int64_t n_per_stratum = drop.stratum / kBlockSamples;
  const uint32_t due = drop.threshold * drop.stratum;
  Ways<Bits> left{};  // How many are still to be dropped, times 65536.
  for (int64_t block = samples.begin / drop.stratum * n_per_stratum, within = 0;
       block * kBlockSamples < samples.end;
       ++block, within = within + 1 == n_per_stratum ? 0 : within + 1) {
    if (within == 0) left.fill(hn::Set(narrow, due));
    if (within == 0 && due % kAllBits != 0) {
      const Ways<VectorWords> words = philox_vector(key, ids, row, block | kSecondStream);
      for (int way = 0; way < kWays; ++way) {
        const Bits rounding = hn::ShiftRight<16>(words[way][0]);
        left[way] = hn::ShiftLeft<16>(hn::ShiftRight<16>(hn::Add(left[way], rounding)));
      }
    }
    const auto n_remaining = static_cast<uint32_t>(drop.stratum - within * kBlockSamples);
    const auto keeps = [&](int way, int sample, Bits draw) HWY_ATTR {
      const auto is_kept = hn::Ge(
          hn::Mul(hn::ShiftRight<16>(draw), hn::Set(narrow, n_remaining - sample)), left[way]);
      left[way] = hn::IfThenElse(is_kept, left[way], hn::Sub(left[way], one));
      return is_kept;
    };
    place_bits(block_bits(philox_vector(key, ids, row, block), keeps), block, samples, all);
  }
}

void draw_words(Key key, const Drop& drop, uint32_t row, Range samples, const uint64_t* ids,
                int64_t n, uint32_t* bits) {
  if (drop.threshold == 0 || drop.threshold == kAllBits) {
    std::fill_n(bits, n, drop.threshold == 0 ? ~0U : 0U);
    return;
  }
  for (int64_t i = 0; i < n; i += kWays * kLanes) {
    Ways<Bits> all{};
    if (drop.stratum == 0) {
      independent_bits(key, drop, row, samples, ids + i, all);
    } else {
      stratum_bits(key, drop, row, samples, ids + i, all);
    }
    for (int way = 0; way < kWays; ++way) hn::StoreU(all[way], Narrow(), bits + i + way * kLanes);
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
    for (int64_t first = 0; first < n; first += kWays * kLanes) {
      const Ways<VectorWords> high = philox_vector(draw.key, ids + first, row, block);
      const Ways<VectorWords> low =
          philox_vector(draw.key, ids + first, row, block | kSecondStream);
      const Range mine = samples.overlap({block * kBlockSamples, (block + 1) * kBlockSamples});
      for (int64_t way = 0, i = first; way < kWays && i < n; ++way, i += kLanes) {
        for (int64_t sample = mine.begin; sample < mine.end; ++sample) {
          // The sample's 16 bits, in the high half.
          const auto own = [&](const VectorWords& words) HWY_ATTR {
            const Bits word = words[sample % kBlockSamples / 2];
            return sample % 2 == 0 ? hn::ShiftLeft<16>(word) : word;
          };
          const Bits bits = hn::Or(hn::ShiftLeft<7>(hn::ShiftRight<16>(own(high[way]))),
                                   hn::ShiftRight<25>(own(low[way])));
          const auto whole = hn::ConvertTo(floats, hn::BitCast(hn::RebindToSigned<Floats>(), bits));
          hn::StoreN(hn::MulAdd(whole, hn::Set(floats, 0x1p-23F), hn::Set(floats, 0x1p-24F)),
                     floats, output + (sample - samples.begin) * draw.n_inner + i, n - i);
        }
      }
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
