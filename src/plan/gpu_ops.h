// The ops that layers become on a GPU. kernels/gpu_layers.h says what they compute.

#pragma once

#include "model/graph.h"

namespace dropcast {

/// (input, weight, stride, padding, dilation, groups, transposed, output_padding, allows_tf32)
const OpPtr& convolve_op();
/// (input, weight, stride, padding, dilation, groups, bias, residual)
const OpPtr& convolve_relu_op();
/// (input, window)
const OpPtr& pool_windows_op();
/// (input, shift, weight, bias, groups, eps), to the scales and the offsets.
const OpPtr& group_scales_op();

/// (input, dtype), between float32 and 16 bits. It notes an overflow, also from float32 to float32.
const OpPtr& cast_op();
/// (input), to the same tensor. It notes an overflow.
const OpPtr& watch_op();
/// (input, format, axis), to a split format. Only a chain can run it.
const OpPtr& split_op();

/// Appends the layer, a linear one or a convolution with one tap, as a product in float32 of
/// `input` and `weight`, which is [outputs, inputs]. Both have 16 bits. It leaves the bias out.
Operand append_wide_product(Graph& graph, const Node& layer, const Operand& input,
                            const at::Tensor& weight, int64_t axis);

/// Makes `value`, plus the layer's bias if it has one, the layer's result. Returns true.
bool finish_with_bias(Graph& graph, const Node& layer, const Operand& value);

}  // namespace dropcast
