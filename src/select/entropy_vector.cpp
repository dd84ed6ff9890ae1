#include "select/entropy_vector.h"

#include <numbers>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "select/entropy_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;

/// Within 4e-8 before rounding, and finite at 0. Highway's own takes twice the steps, with a
/// division. The number is 2^e (1 + f), with 1 + f between the roots of 1/2 and 2.
HWY_INLINE hn::Vec<Floats> quick_log(hn::Vec<Floats> x) {
  const Floats floats;
  const hn::RebindToSigned<Floats> integers;
  const auto bits = hn::BitCast(integers, x);
  const auto exponent = hn::ShiftRight<23>(bits - hn::Set(integers, 0x3F3504F3));
  const auto f = hn::BitCast(floats, bits - hn::ShiftLeft<23>(exponent)) - hn::Set(floats, 1);
  auto sum = hn::Set(floats, -0.100346132F);
  for (const float term :
       {0.163356481F, -0.173259976F, 0.198882768F, -0.249614649F, 0.333352614F, -0.500005844F, 1.F})
    sum = hn::MulAdd(sum, f, hn::Set(floats, term));
  return hn::MulAdd(sum, f,
                    hn::ConvertTo(floats, exponent) * hn::Set(floats, std::numbers::ln2_v<float>));
}

void add_entropies(const float* lines, int64_t n_lines, int64_t width, const float* weights,
                   double* sums) {
  const Floats floats;
  for (int64_t line = 0; line < n_lines; ++line, lines += width) {
    auto sum = hn::Zero(floats);
    HWY_UNROLL(4)
    for (int64_t i = 0; i < width; i += hn::MaxLanes(floats)) {
      const auto p = hn::LoadU(floats, lines + i);
      sum = hn::MulAdd(p * hn::LoadU(floats, weights + i), quick_log(p), sum);
    }
    sums[line] -= hn::ReduceSum(floats, sum);
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(add_entropies);

void add_weighted_entropies(const float* lines, int64_t n_lines, int64_t width,
                            const float* weights, double* sums) {
  HWY_DYNAMIC_DISPATCH(add_entropies)(lines, n_lines, width, weights, sums);
}

}  // namespace dropcast
#endif
