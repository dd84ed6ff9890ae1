#include "kernels/recurrence_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/recurrence_vector.cpp"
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

void step_gated_units(const float* from_input, const float* from_state, int64_t n_units,
                      const float* bias, const float* before, float* state) {
  for (int64_t i = 0; i < n_units; i += hn::MaxLanes(kFloats)) {
    const auto load = [&](const float* numbers, int64_t gate = 0) HWY_ATTR {
      return hn::LoadN(kFloats, numbers + gate * n_units + i, n_units - i);
    };
    const X reset = sigmoid(load(from_input) + load(from_state));
    const X update = sigmoid(load(from_input, 1) + load(from_state, 1));
    const X fresh =
        VectorMath::tanh(hn::MulAdd(reset, load(from_state, 2) + load(bias), load(from_input, 2)));
    hn::StoreN(hn::MulAdd(update, load(before) - fresh, fresh), kFloats, state + i, n_units - i);
  }
}

}  // namespace
}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(step_units);
HWY_EXPORT(step_gated_units);

void step_gru(const float* from_input, const float* from_state, int64_t n_units, const float* bias,
              const float* before, float* state) {
  HWY_DYNAMIC_DISPATCH(step_gated_units)(from_input, from_state, n_units, bias, before, state);
}

void step_lstm(const float* from_input, const float* from_state, int64_t n_units, float* cell,
               float* state) {
  HWY_DYNAMIC_DISPATCH(step_units)(from_input, from_state, n_units, cell, state);
}

}  // namespace dropcast
#endif
