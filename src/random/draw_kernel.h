// The GPU's draws. These take its memory, and queue one kernel each on the current stream.

#pragma once

#include <c10/core/ScalarType.h>

#include "random/draw.h"

namespace dropcast {

/// The plain way to mask, for the reference and for what no chain takes.
void drop_on_gpu(const Draw& draw, const Drop& drop, c10::ScalarType dtype, const void* input,
                 void* output);
void uniform_on_gpu(const Draw& draw, float* output);

}  // namespace dropcast
