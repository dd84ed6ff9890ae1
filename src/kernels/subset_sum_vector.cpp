#include "kernels/subset_sum_vector.h"

#include <array>
#include <vector>

#include "support/range.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/subset_sum_vector.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
/// Columns in one pass. With them, the tables and the sums fit in the first-level cache.
constexpr int64_t kWidth = 4 * kLanes;
constexpr int64_t kBlockTerms = 16;
constexpr int64_t kPassSamples = 64;
constexpr int64_t kTableFloats = 16 * kWidth;

/// For each block of 16 terms and each sample, which of the terms it has.
void transpose_bits(const SubsetSums& sums, Range samples, uint16_t* codes) {
  const hn::RebindToUnsigned<Floats> words;
  const auto n_terms = static_cast<int64_t>(sums.terms.size());
  for (int64_t first = 0; first < n_terms; first += kBlockTerms, codes += kPassSamples) {
    const uint32_t valid = (1U << HWY_MIN(kBlockTerms, n_terms - first)) - 1;
    for (int64_t sample = samples.begin; sample < samples.end; ++sample) {
      const uint32_t* bits = sums.bits + sample / 32 * sums.bits_stride + first;
      const auto wanted = hn::Set(words, 1U << (sample % 32));
      uint64_t code = 0;
      for (int64_t i = 0; i < kBlockTerms; i += kLanes) {
        code |= hn::BitsFromMask(words, hn::TestBit(hn::LoadU(words, bits + i), wanted)) << i;
      }
      codes[sample - samples.begin] = static_cast<uint16_t>(code & valid);
    }
  }
}

/// Entry e of the table is the sum of the terms whose bits are set in e. Entry 0 stays zero.
HWY_INLINE void fill_table(const SubsetSums& sums, const float* columns, int64_t first,
                           float* table) {
  const Floats floats;
  const auto last = static_cast<int64_t>(sums.terms.size()) - 1;
  std::array<const float*, 4> rows{};
  std::array<float, 4> scales{};
  for (int64_t i = 0; i < 4; ++i) {
    rows[i] = columns + sums.terms[HWY_MIN(first + i, last)] * sums.term_stride;
    scales[i] = sums.scales[HWY_MIN(first + i, last)];
    const float* later =
        columns + sums.terms[HWY_MIN(first + i + kBlockTerms, last)] * sums.term_stride;
    for (int64_t column = 0; column < kWidth; column += 16) hwy::Prefetch(later + column);
  }
  for (int64_t column = 0; column < kWidth; column += kLanes) {
    const auto term = [&](int i) HWY_ATTR {
      return hn::Mul(hn::LoadU(floats, rows[i] + column), hn::Set(floats, scales[i]));
    };
    const auto put = [&](int entry, Vector sum)
                         HWY_ATTR { hn::Store(sum, floats, table + entry * kWidth + column); };
    const Vector a = term(0);
    const Vector b = term(1);
    const Vector both = hn::Add(a, b);
    const auto put_four = [&](int entry, Vector base) HWY_ATTR {
      put(entry, base);
      put(entry + 1, hn::Add(base, a));
      put(entry + 2, hn::Add(base, b));
      put(entry + 3, hn::Add(base, both));
    };
    put(1, a);
    put(2, b);
    put(3, both);
    const Vector c = term(2);
    const Vector d = term(3);
    put_four(4, c);
    put_four(8, d);
    put_four(12, hn::Add(c, d));
  }
}

/// Adds one block's terms for each sample, and hands each vector of sums to `store`.
template <typename Store>
HWY_INLINE void add_block(const float* tables, const uint16_t* codes, int64_t n_samples,
                          const float* before, int64_t before_stride, const Store& store) {
  const Floats floats;
  for (int64_t sample = 0; sample < n_samples; ++sample, before += before_stride) {
    const int64_t code = codes[sample];
    const float* t0 = tables + (code & 15) * kWidth;
    const float* t1 = tables + kTableFloats + ((code >> 4) & 15) * kWidth;
    const float* t2 = tables + 2 * kTableFloats + ((code >> 8) & 15) * kWidth;
    const float* t3 = tables + 3 * kTableFloats + (code >> 12) * kWidth;
    HWY_UNROLL(4)
    for (int64_t i = 0; i < kWidth; i += kLanes) {
      const Vector low = hn::Add(hn::Load(floats, t0 + i), hn::Load(floats, t1 + i));
      const Vector high = hn::Add(hn::Load(floats, t2 + i), hn::Load(floats, t3 + i));
      store(sample, i, hn::Add(hn::Add(low, hn::LoadU(floats, before + i)), high));
    }
  }
}

void add_subsets_in_passes(const SubsetSums& given) {
  const SubsetSums sums = given;  // A copy, which the stores can't alias.
  const Floats floats;
  const auto n_terms = static_cast<int64_t>(sums.terms.size());
  const int64_t n_blocks = HWY_MAX(ceil_div(n_terms, kBlockTerms), 1);
  std::vector<uint16_t> codes(n_blocks * kPassSamples);
  HWY_ALIGN std::array<float, 4 * kTableFloats> tables;        // NOLINT(*-member-init)
  HWY_ALIGN std::array<float, kPassSamples * kWidth> partial;  // NOLINT(*-member-init)
  for (int64_t table = 0; table < 4; ++table)
    std::fill_n(&tables[table * kTableFloats], kWidth, 0.0F);
  for (int64_t pass = 0; pass * kPassSamples < sums.n_samples; ++pass) {
    const Range samples = Range{0, sums.n_samples}.piece(pass, kPassSamples);
    transpose_bits(sums, samples, codes.data());
    for (int64_t column = 0; column < sums.n_columns; column += kWidth) {
      const float* columns = sums.matrix + column / kPanel * sums.panel_stride + column % kPanel;
      float* output = sums.output + samples.begin * sums.n_columns + column;
      const int64_t n_left = sums.n_columns - column;
      const auto keep = [&](int64_t sample, int64_t i, Vector sum)
                            HWY_ATTR { hn::Store(sum, floats, &partial[sample * kWidth + i]); };
      const auto finish = [&](int64_t sample, int64_t i, Vector sum) HWY_ATTR {
        // Written so that a NaN stays one.
        if (sums.has_relu) sum = hn::IfThenZeroElse(hn::Lt(sum, hn::Zero(floats)), sum);
        if (n_left >= kWidth) {
          hn::StoreU(sum, floats, output + sample * sums.n_columns + i);
        } else if (i < n_left) {
          hn::StoreN(sum, floats, output + sample * sums.n_columns + i, n_left - i);
        }
      };
      for (int64_t block = 0; block < n_blocks; ++block) {
        for (int64_t table = 0; table < 4 && block * kBlockTerms + 4 * table < n_terms; ++table) {
          fill_table(sums, columns, block * kBlockTerms + 4 * table, &tables[table * kTableFloats]);
        }
        const float* before = block == 0 ? sums.bias + column : partial.data();
        const int64_t stride = block == 0 ? 0 : kWidth;
        if (block + 1 < n_blocks) {
          add_block(tables.data(), &codes[block * kPassSamples], samples.size(), before, stride,
                    keep);
        } else {
          add_block(tables.data(), &codes[block * kPassSamples], samples.size(), before, stride,
                    finish);
        }
      }
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(add_subsets_in_passes);

void add_subsets(const SubsetSums& sums) { HWY_DYNAMIC_DISPATCH(add_subsets_in_passes)(sums); }

}  // namespace dropcast
#endif
