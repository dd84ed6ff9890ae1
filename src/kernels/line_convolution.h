// Convolutions of 1 to 3 axes in CPU float32, plain or transposed, a line of the output at a time.
//
// In a channels-last line, the inputs of a few neighbouring outputs lie side by side. So those
// outputs are one row of a product with a banded matrix, which fills a vector even where a layer
// has only a few channels. A depthwise layer has a diagonal matrix for each tap.
//
// Layers that follow each other pass on single lines, so what lies between them stays in the cache.

#pragma once

#include "kernels/chain_steps.h"
#include "kernels/gpu_layers.h"

namespace dropcast {

/// Whether each channel has a kernel of its own, and no other.
bool is_depthwise(const at::Tensor& weight, const ConvolutionShape& shape);
/// Whether each pixel of the output is made of the same one of the input.
bool is_pointwise(const at::Tensor& weight, const ConvolutionShape& shape);

/// The matrices. Undefined if they would not stay in the cache, or for other kinds of groups.
at::Tensor prepare_lines(const at::Tensor& weight, const ConvolutionShape& shape);

struct LineLayer {
  at::Tensor prepared;
  at::Tensor weight;
  at::Tensor bias;
  ConvolutionShape shape;
  std::optional<ChainStep> activation;  ///< A step that `is_function`.
};

/// Applies the layers in turn. The result is channels-last, and has NaNs only where ATen's has.
at::Tensor convolve_lines(const at::Tensor& input, const std::vector<LineLayer>& layers);

}  // namespace dropcast
