#include "kernels/gemm_vector.h"

#include <array>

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
HWY_INLINE void multiply_block(const Gemm& gemm, int64_t row, int64_t column) {
  const Floats floats;
  std::array<std::array<hn::Vec<Floats>, kVectors>, kRows> sums;  // NOLINT(*-member-init)
  HWY_UNROLL(12)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::Zero(floats);
  }
  const int64_t left_stride = gemm.left_stride;
  const int64_t right_stride = gemm.right_stride;
  for (int64_t index = 0; index < gemm.n_parts; ++index) {
    const Gemm::Part part = gemm.parts[index];
    const float* left = gemm.left + row * left_stride + part.left;
    const float* right = gemm.right + column + part.right;
    for (int64_t k = 0; k < part.n_terms; ++k, right += right_stride) {
      HWY_UNROLL(12)
      for (int r = 0; r < kRows; ++r) {
        const auto factor = hn::Set(floats, left[r * left_stride + k]);
        HWY_UNROLL(4)
        for (int v = 0; v < kVectors; ++v)
          sums[r][v] = hn::MulAdd(factor, hn::LoadU(floats, right + v * kLanes), sums[r][v]);
      }
    }
  }
  const int64_t output_stride = gemm.output_stride;
  float* output = gemm.output + row * output_stride + column;
  HWY_UNROLL(12)
  for (int r = 0; r < kRows; ++r) {
    HWY_UNROLL(4)
    for (int v = 0; v < kVectors; ++v)
      hn::StoreU(sums[r][v], floats, output + r * output_stride + v * kLanes);
  }
}

/// Takes blocks of `kRows` while they fit, and the rest as one block.
template <int kRows, int kVectors>
HWY_INLINE void multiply_rows(const Gemm& gemm, int64_t row, int64_t column) {
  for (; row + kRows <= gemm.n_rows; row += kRows)
    multiply_block<kRows, kVectors>(gemm, row, column);
  if constexpr (kRows > 1) {
    if (row < gemm.n_rows) multiply_rows<kRows - 1, kVectors>(gemm, row, column);
  }
}

/// Takes strips of `kVectors` while they fit, and returns the first column that is left.
template <int kVectors>
int64_t multiply_strips(const Gemm& gemm, int64_t column) {
  constexpr int kRows = HWY_MIN(kSums / kVectors, 8);
  for (; column + kVectors * kLanes <= gemm.n_columns; column += kVectors * kLanes)
    multiply_rows<kRows, kVectors>(gemm, 0, column);
  return column;
}

void multiply_all(const Gemm& given) {
  Gemm gemm = given;
  const Gemm::Part whole{0, 0, gemm.n_terms};
  if (gemm.parts == nullptr) {
    gemm.parts = &whole;
    gemm.n_parts = 1;
  }
  int64_t column = 0;
  if constexpr (kSums == 24) column = multiply_strips<3>(gemm, multiply_strips<4>(gemm, 0));
  multiply_strips<1>(gemm, multiply_strips<2>(gemm, column));
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(multiply_all);

void multiply(const Gemm& gemm) { HWY_DYNAMIC_DISPATCH(multiply_all)(gemm); }

}  // namespace dropcast
#endif
