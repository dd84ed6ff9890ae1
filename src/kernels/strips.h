// A linear layer's weight in strips of columns, each of which lies in one piece in the cache.

#pragma once

#include "kernels/gemm_vector.h"
#include "support/tensors.h"

namespace dropcast {

/// From [outputs, inputs] to [strips, inputs, columns].
at::Tensor prepare_strips(const at::Tensor& weight);

/// `gemm` needs no terms and no right operand.
void multiply_strips(Gemm gemm, const at::Tensor& strips);

}  // namespace dropcast
