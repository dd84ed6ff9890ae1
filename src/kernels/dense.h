#pragma once

// Layers for CPU float32, with their weights laid out once instead of on every call.

#include "kernels/convolution.h"
#include "kernels/gpu_layers.h"
#include "kernels/pool_vector.h"

namespace dropcast {

// Each `prepare_` gives the weight in the form that its `run_` takes, or an undefined tensor where
// ATen's own op is the best there is. Images come out channels-last.

at::Tensor prepare_linear(const at::Tensor& weight);
/// It takes a ReLU unless `prepared.is_mkldnn()`.
at::Tensor run_linear(const at::Tensor& input, const at::Tensor& prepared, const at::Tensor& bias,
                      bool has_relu = false);

/// With two or three axes, and not transposed.
at::Tensor prepare_convolution(const at::Tensor& weight, const ConvolutionShape& shape,
                               const Shape& input_shape);
/// It takes the weight as it is too.
at::Tensor run_convolution(const at::Tensor& input, const at::Tensor& prepared,
                           const at::Tensor& bias, const ConvolutionShape& shape);

/// Needs fewer products, and rounds a few times more. Its rounding spreads over a whole patch, so
/// an image with values of very unequal sizes side by side gets the direct method.
at::Tensor prepare_winograd(const Convolution& convolution, Pair output_size);
at::Tensor run_winograd(const Convolution& convolution, const at::Tensor& prepared,
                        const at::Tensor& input);

/// `pool` need only have its window, stride, padding and ReLU.
at::Tensor max_pool_channels_last(Pool pool, const at::Tensor& input);

}  // namespace dropcast
