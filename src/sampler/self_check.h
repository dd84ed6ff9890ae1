#pragma once

#include "sampler/sampler.h"

namespace dropcast {

/// Relative to the size of `expected`. Infinities and NaN must be in the same places.
double relative_distance(const at::Tensor& actual, const at::Tensor& expected);

/// Throws unless the device's masks are the host's.
void check_masks(at::Device device);

/// Whether tiles can run as CUDA graphs: they never wait for the GPU, and a replay on other rows
/// and samples gives what launching each kernel gives. No other thread may use the GPU meanwhile.
bool can_replay(const Plan& plan, const Measure& measure, const Tensors& examples,
                const at::Tensor& labels, double tolerance);

}  // namespace dropcast
