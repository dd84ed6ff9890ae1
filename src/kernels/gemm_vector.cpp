#include "kernels/gemm_vector.h"

#include <array>
#include <utility>

#include "support/range.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/gemm_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());
/// The sums take three quarters of the registers.
constexpr int kSums = kLanes == 16 ? 24 : 12;

template <int kRows, int kVectors>
using Sums = std::array<std::array<hn::Vec<Floats>, kVectors>, kRows>;

HWY_INLINE hn::Vec<Floats> clamp(hn::Vec<Floats> x, hn::Vec<Floats> low, hn::Vec<Floats> high) {
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSE2
  // These instructions give their second operand if it is a NaN.
  return hn::Min(high, hn::Max(low, x));
#else
  return hn::IfThenElse(hn::IsNaN(x), x, hn::Clamp(x, low, high));
#endif
}

template <int kRows, int kVectors>
HWY_INLINE void store_block(const Gemm& gemm, int64_t row, int64_t column,
                            Sums<kRows, kVectors>& sums) {
  const Floats floats;
  const int64_t stride = gemm.output_stride;
  const float* bias = gemm.bias;
  const bool is_clamped = gemm.low != -INFINITY || gemm.high != INFINITY;
  const auto low = hn::Set(floats, gemm.low);
  const auto high = hn::Set(floats, gemm.high);
  const int64_t n_last = gemm.n_columns - column - (kVectors - 1) * kLanes;
  float* output = gemm.output + row * stride + column;
  HWY_UNROLL(4)
  for (int v = 0; v < kVectors; ++v, output += kLanes) {
    if (bias != nullptr) {
      const int64_t first = column + v * kLanes;
      const auto added = v + 1 < kVectors ? hn::LoadU(floats, bias + first)
                                          : hn::LoadN(floats, bias + first, n_last);
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) sums[r][v] = hn::Add(sums[r][v], added);
    }
    if (is_clamped) {
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) sums[r][v] = clamp(sums[r][v], low, high);
    }
    if (v + 1 < kVectors || n_last >= kLanes) {
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) hn::StoreU(sums[r][v], floats, output + r * stride);
    } else {
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) hn::StoreN(sums[r][v], floats, output + r * stride, n_last);
    }
  }
}

template <bool kIsDiagonal, int kRows, int kVectors>
void multiply_block(const Gemm& gemm, int64_t row, int64_t column) {
  const Floats floats;
  Sums<kRows, kVectors> sums;  // NOLINT(*-member-init)
  HWY_UNROLL(12)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(floats);
  }
  const int64_t left_stride = gemm.left_stride;
  const int64_t right_stride = gemm.right_stride;
  const float* first_left = gemm.left + row * left_stride + (kIsDiagonal ? column : 0);
  for (int64_t index = 0; index < gemm.n_parts; ++index) {
    const Gemm::Part part = gemm.parts[index];
    const float* left = first_left + part.left;
    const float* right = gemm.right + column + part.right;
    for (int64_t k = 0; k < (kIsDiagonal ? 1 : part.n_terms); ++k, right += right_stride) {
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) {
        const float* line = left + r * left_stride;
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v) {
          const auto factor =
              kIsDiagonal ? hn::LoadU(floats, line + v * kLanes) : hn::Set(floats, line[k]);
          sums[r][v] = hn::MulAdd(factor, hn::LoadU(floats, right + v * kLanes), sums[r][v]);
        }
      }
    }
  }
  store_block<kRows, kVectors>(gemm, row, column, sums);
}

/// The blocks of a strip differ by one row at most, since a low one would wait for its own sums.
template <bool kIsDiagonal, int kVectors, int... kFewerRows>
void multiply_strip(const Gemm& gemm, int64_t column, std::integer_sequence<int, kFewerRows...>) {
  static constexpr std::array kBlocks{&multiply_block<kIsDiagonal, kFewerRows + 1, kVectors>...};
  const int64_t n_blocks = ceil_div(gemm.n_rows, std::ssize(kBlocks));
  const int64_t height = gemm.n_rows / n_blocks;
  const int64_t n_higher = gemm.n_rows % n_blocks;
  for (int64_t block = 0, row = 0; block < n_blocks; ++block) {
    const int64_t n_rows = height + (block < n_higher ? 1 : 0);
    kBlocks[n_rows - 1](gemm, row, column);
    row += n_rows;
  }
}

template <bool kIsDiagonal, int kMostVectors>
HWY_INLINE void multiply_vectors(const Gemm& gemm, int64_t column, int64_t n_vectors) {
  if constexpr (kMostVectors > 1) {
    if (n_vectors < kMostVectors)
      return multiply_vectors<kIsDiagonal, kMostVectors - 1>(gemm, column, n_vectors);
  }
  multiply_strip<kIsDiagonal, kMostVectors>(
      gemm, column, std::make_integer_sequence<int, HWY_MIN(kSums / kMostVectors, 8)>());
}

/// The strips are as even as the blocks.
template <bool kIsDiagonal>
HWY_INLINE void multiply_strips(const Gemm& gemm) {
  constexpr int kMostVectors = kSums == 24 && !kIsDiagonal ? 4 : 2;
  const int64_t n_vectors = ceil_div(gemm.n_columns, kLanes);
  const int64_t n_strips = gemm.n_rows > 0 ? ceil_div(n_vectors, kMostVectors) : 0;
  for (int64_t strip = 0, column = 0; strip < n_strips; ++strip) {
    const int64_t width = n_vectors / n_strips + (strip < n_vectors % n_strips ? 1 : 0);
    multiply_vectors<kIsDiagonal, kMostVectors>(gemm, column, width);
    column += width * kLanes;
  }
}

void multiply_dense(const Gemm& given) {
  Gemm gemm = given;
  const Gemm::Part whole{0, 0, gemm.n_terms};
  if (gemm.parts == nullptr) {
    gemm.parts = &whole;
    gemm.n_parts = 1;
  }
  multiply_strips<false>(gemm);
}

void multiply_by_column(const Gemm& gemm) { multiply_strips<true>(gemm); }

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(multiply_dense);
HWY_EXPORT(multiply_by_column);

void multiply(const Gemm& gemm) { HWY_DYNAMIC_DISPATCH(multiply_dense)(gemm); }
void multiply_diagonals(const Gemm& gemm) { HWY_DYNAMIC_DISPATCH(multiply_by_column)(gemm); }

}  // namespace dropcast
#endif
