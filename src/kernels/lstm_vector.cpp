#include "kernels/lstm_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/lstm_vector.cpp"
#include <hwy/foreach_target.h>
// The next two must follow that one.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/vector_math.inc"

HWY_INLINE X sigmoid(X x) {
  return VectorMath::of(1) / (VectorMath::of(1) + VectorMath::exp(hn::Neg(x)));
}

void step_units(const float* from_input, const float* from_state, int64_t n_units, float* cell,
                float* state) {
  for (int64_t i = 0; i < n_units; i += hn::MaxLanes(kFloats)) {
    const int64_t n = n_units - i;
    const auto gate = [&](int64_t number) HWY_ATTR {
      return hn::LoadN(kFloats, from_input + number * n_units + i, n) +
             hn::LoadN(kFloats, from_state + number * n_units + i, n);
    };
    const X held = hn::MulAdd(sigmoid(gate(1)), hn::LoadN(kFloats, cell + i, n),
                              sigmoid(gate(0)) * VectorMath::tanh(gate(2)));
    hn::StoreN(held, kFloats, cell + i, n);
    hn::StoreN(sigmoid(gate(3)) * VectorMath::tanh(held), kFloats, state + i, n);
  }
}

}  // namespace
}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(step_units);

void step_lstm(const float* from_input, const float* from_state, int64_t n_units, float* cell,
               float* state) {
  HWY_DYNAMIC_DISPATCH(step_units)(from_input, from_state, n_units, cell, state);
}

}  // namespace dropcast
#endif
