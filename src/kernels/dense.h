#pragma once

// Layers for CPU float32, with their weights laid out once instead of on every call.

#include "kernels/convolution.h"
#include "kernels/pool_vector.h"

namespace dropcast {

/// These give an empty `Layer` where ATen's own op is the best there is. Images come out
/// channels-last.
Layer prepare_linear(const at::Tensor& weight, const at::Tensor& bias, bool has_relu);
Layer prepare_convolution(const Convolution& convolution, const Shape& input_shape);

/// Needs fewer products, and rounds a few times more.
Layer prepare_winograd(const Convolution& convolution, Pair output_size);

/// `pool` need only have its window, stride, padding and ReLU.
at::Tensor max_pool_channels_last(Pool pool, const at::Tensor& input);

}  // namespace dropcast
