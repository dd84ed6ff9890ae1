#pragma once

#include <c10/core/ScalarType.h>

#include "random/draw.h"

namespace dropcast {

/// These launch on the current stream. A build without CUDA has versions that throw.
void drop_cuda(const Draw& draw, const Drop& drop, c10::ScalarType dtype, const void* input,
               void* output);
void uniform_cuda(const Draw& draw, float* output);

}  // namespace dropcast
