// Layers as a GPU runs them fastest. Images have the shape [items, channels, ...], with 1 to 3 more
// axes. Those that these give have the channels innermost in memory.

#pragma once

#include "model/op.h"

namespace dropcast {

struct ConvolutionShape {
  Shape stride, padding, dilation;
  bool is_transposed = false;
  Shape output_padding;
  int64_t n_groups = 1;
};

/// The images or a convolution's weight, with axis 1 innermost in memory.
at::Tensor channels_last(const at::Tensor& images);

/// Without a bias, which cuDNN would add in a pass of its own.
at::Tensor convolve(const at::Tensor& images, const at::Tensor& weight, ConvolutionShape shape,
                    bool allows_tf32);
/// relu(convolution + bias + residual), of which the last may be undefined. A NaN becomes 0.
at::Tensor convolve_with_relu(const at::Tensor& images, const at::Tensor& weight,
                              const at::Tensor& bias, const at::Tensor& residual,
                              ConvolutionShape shape);

/// A linear layer along `axis`, from operands of 16 bits to a result in float32. `weight` has rows
/// past `n_outputs`, up to a multiple of 8.
at::Tensor wide_product(const at::Tensor& input, const at::Tensor& weight, int64_t n_outputs,
                        int64_t axis);

/// Max-pooling over windows that lie side by side. ATen's would also write where each maximum is.
at::Tensor pool_whole_windows(const at::Tensor& images, const Shape& window);

/// What a group norm of `images + shift` multiplies `images` by, and what it then adds. Both are
/// float32 [items, channels, 1, ...]. The three operands are float32 [channels].
std::pair<at::Tensor, at::Tensor> group_norm_scales(const at::Tensor& images,
                                                    const at::Tensor& shift,
                                                    const at::Tensor& weight,
                                                    const at::Tensor& bias, int64_t n_groups,
                                                    double epsilon);

}  // namespace dropcast
