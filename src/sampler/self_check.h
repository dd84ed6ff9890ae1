#pragma once

#include "plan/plan.h"

namespace dropcast {

/// Relative to the size of `expected`. Infinities and NaN must be in the same places.
double relative_distance(const at::Tensor& actual, const at::Tensor& expected);

/// Throws unless the device's fused kernel gives the host's plain masks, applied by ATen.
void check_draws(at::Device device);

/// Draws a few samples of the first rows with the plan and with the plain graph, on the same
/// masks, and throws if they differ.
void check_plan(const Plan& plan, const Tensors& examples, at::Device device, uint64_t seed);

}  // namespace dropcast
