#pragma once

#include <string>

#include "gpu/gpu.h"
#include "plan/plan.h"

namespace dropcast {

/// Tries those of the GPU's fast paths that the model has a use for, at sizes that fill no vector
/// or tile, against plain ATen on the host. Gives for each `Kernel` why it is off, which is empty
/// for one that is on or that has no use. `kernels` gets those that are on.
std::vector<std::string> check_gpu_kernels(const Gpu& gpu, const Graph& model,
                                           Arithmetic arithmetic, Kernels& kernels);

}  // namespace dropcast
