#include "kernels/recurrence_vector.h"

#include <array>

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

constexpr int64_t kLanes = hn::MaxLanes(kFloats);

/// Its error is under 2e-7, which is all that a gate needs.
HWY_INLINE X sigmoid(X x) {
  const X half = VectorMath::of(0.5F);
  return hn::MulAdd(VectorMath::tanh(x * half), half, half);
}

/// Calls `visit(load, store)` for each vector of units.
template <typename Visit>
HWY_INLINE void for_each_vector(int64_t n_units, const Visit& visit) {
  int64_t i = 0;
  for (; i + kLanes <= n_units; i += kLanes) {
    visit([i](const float* from) { return hn::LoadU(kFloats, from + i); },
          [i](X x, float* to) { hn::StoreU(x, kFloats, to + i); });
  }
  if (i == n_units) return;
  visit([=](const float* from) { return hn::LoadN(kFloats, from + i, n_units - i); },
        [=](X x, float* to) { hn::StoreN(x, kFloats, to + i, n_units - i); });
}

// Each step takes two passes, so that the processor can overlap the vectors of each.

void step_units(const float* from_input, const float* from_state, int64_t n_units, float* cell,
                float* state) {
  const auto gate = [=](const auto& load, int64_t number) {
    return load(from_input + number * n_units) + load(from_state + number * n_units);
  };
  for_each_vector(n_units, [=](auto load, auto store) {
    store(hn::MulAdd(sigmoid(gate(load, 1)), load(cell),
                     sigmoid(gate(load, 0)) * VectorMath::tanh(gate(load, 2))),
          cell);
  });
  for_each_vector(n_units, [=](auto load, auto store) {
    store(sigmoid(gate(load, 3)) * VectorMath::tanh(load(cell)), state);
  });
}

void step_gated_units(const float* from_input, const float* from_state, int64_t n_units,
                      const float* bias, const float* before, float* state) {
  for_each_vector(n_units, [=](auto load, auto store) {
    store(hn::MulAdd(sigmoid(load(from_input) + load(from_state)),
                     load(from_state + 2 * n_units) + load(bias), load(from_input + 2 * n_units)),
          state);
  });
  for_each_vector(n_units, [=](auto load, auto store) {
    const X update = sigmoid(load(from_input + n_units) + load(from_state + n_units));
    const X fresh = VectorMath::tanh(load(state));
    store(hn::MulAdd(update, load(before) - fresh, fresh), state);
  });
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
