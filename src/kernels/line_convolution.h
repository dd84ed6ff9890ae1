// Convolutions of 1 to 3 axes in CPU float32, plain or transposed, a line of the output at a time.
//
// In a channels-last line, the inputs of a few neighbouring outputs lie side by side. So those
// outputs are one row of a product with a banded matrix, which fills a vector even where a layer
// has only a few channels.

#pragma once

#include "kernels/gpu_layers.h"

namespace dropcast {

/// The banded matrices. Undefined if they would not stay in the cache, or if there are groups.
at::Tensor prepare_lines(const at::Tensor& weight, const ConvolutionShape& shape);

/// The result is channels-last. Of `weight` it reads only the sizes.
at::Tensor convolve_lines(const at::Tensor& input, const at::Tensor& prepared,
                          const at::Tensor& weight, const at::Tensor& bias,
                          const ConvolutionShape& shape);

}  // namespace dropcast
