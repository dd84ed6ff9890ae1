#include "kernels/dense.h"

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include "kernels/strips.h"
#include "kernels/winograd_vector.h"

namespace dropcast {
namespace {

/// Up to this many weights, a layer stays in cache, and oneDNN's cost for each call would show.
constexpr int64_t kSmallLayer = 1 << 17;

/// oneDNN through LibTorch's operators. Its own ReLU is not used: it turns a NaN into 0.
at::Tensor call_onednn(const char* name, torch::jit::Stack stack) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxed(stack);
  return stack.at(0).toTensor();
}

c10::IValue no_scalars() { return c10::List<std::optional<at::Scalar>>(); }
Shape as_list(Pair pair) { return {pair[0], pair[1]}; }

at::Tensor small_linear(const at::Tensor& input, const at::Tensor& strips, const at::Tensor& bias,
                        bool has_relu) {
  constexpr int64_t kRowsAtOnce = 96;
  const at::Tensor left = input.contiguous();
  const int64_t n_inputs = left.size(-1);
  const int64_t n_outputs = bias.numel();
  TORCH_CHECK(n_inputs == strips.size(1), "a linear layer's input has the wrong size");
  Shape shape = left.sizes().vec();
  shape.back() = n_outputs;
  at::Tensor output = at::empty(shape);
  const at::Tensor added = bias.contiguous();
  const auto multiply_rows = [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; row += kRowsAtOnce) {
      multiply_strips({.n_rows = std::min(kRowsAtOnce, end - row),
                       .n_columns = n_outputs,
                       .left = left.const_data_ptr<float>() + row * n_inputs,
                       .left_stride = n_inputs,
                       .output = output.data_ptr<float>() + row * n_outputs,
                       .output_stride = n_outputs,
                       .bias = added.const_data_ptr<float>(),
                       .low = has_relu ? 0 : -INFINITY},
                      strips);
    }
  };
  at::parallel_for(0, left.numel() / n_inputs, ceil_div(1 << 22, strips.numel()), multiply_rows);
  return output;
}

Winograd describe_winograd(const Convolution& c, Pair output_size) {
  Winograd layer{Winograd::kPatch + 1 - c.kernel()[0],
                 c.weight.size(1),
                 c.weight.size(0),
                 {},
                 output_size,
                 c.padding};
  layer.kernel_depth = c.is_volume() ? c.weight.size(2) : 1;
  layer.depth_padding = c.depth_padding;
  layer.has_relu = c.has_relu;
  return layer;
}

/// The kernels, as polynomials, evaluated at Winograd's points: [36, inputs, outputs padded].
at::Tensor weights_at_points(const at::Tensor& weight) {
  constexpr double kA = Winograd::kNear;
  constexpr double kB = Winograd::kFar;
  constexpr double kNearScale = 1 / (2 * kA * kA * (kA * kA - kB * kB));
  constexpr double kFarScale = 1 / (2 * kB * kB * (kB * kB - kA * kA));
  const at::Tensor points = at::tensor({0.0, kA, -kA, kB, -kB, 0.0}).unsqueeze(1);
  const at::Tensor scales =
      at::tensor({1 / (kA * kA * kB * kB), kNearScale, kNearScale, kFarScale, kFarScale, 0.0});
  const at::Tensor powers =
      points.to(at::kDouble).pow(at::arange(weight.size(2))) * scales.unsqueeze(1);
  powers[-1][-1] = 1;
  const at::Tensor values =
      at::einsum("yi,xj,ocij->yxco", {powers, powers, weight.to(at::kDouble)});
  return pad_last_axis(values.flatten(0, 1).to(at::kFloat), 16);
}

}  // namespace

at::Tensor prepare_winograd(const Convolution& c, Pair output_size) {
  // Larger weights, which grow fourfold, would be read from memory for every few patches.
  constexpr int64_t kMostWeights = int64_t{128} * 128;
  const int64_t side = c.kernel()[0];
  const Winograd layer = describe_winograd(c, output_size);
  if ((side != 3 && side != 5) || c.kernel()[1] != side || c.stride != Pair{1, 1} ||
      c.dilation != Pair{1, 1} || c.n_groups != 1 ||
      std::min(layer.n_inputs, layer.n_outputs) < 8 ||
      layer.n_inputs * layer.n_outputs * layer.kernel_depth > kMostWeights ||
      output_size[0] * output_size[1] * side * side <
          2 * layer.n_in_slice() * Winograd::kPatch * Winograd::kPatch) {
    return {};
  }
  return weights_at_points(c.is_volume() ? c.weight.transpose(1, 2).flatten(1, 2) : c.weight);
}

at::Tensor run_winograd(const Convolution& c, const at::Tensor& prepared, const at::Tensor& input) {
  const at::Tensor images = channels_last(input);
  TORCH_CHECK(images.size(1) == c.weight.size(1), "a convolution's input has the wrong channels");
  std::vector<std::atomic<bool>> is_uneven(images.size(0));
  Winograd layer = describe_winograd(c, c.output_size(images));
  layer.input_size = {images.size(-2), images.size(-1)};
  layer.input_depth = c.is_volume() ? images.size(2) : 1;
  layer.weights = prepared.const_data_ptr<float>();
  layer.bias = c.bias.const_data_ptr<float>();
  layer.is_uneven = is_uneven.data();
  Shape shape{images.size(0), layer.output_size[0], layer.output_size[1], layer.n_outputs};
  if (c.is_volume()) shape.insert(shape.begin() + 1, layer.output_depth());
  at::Tensor output = at::empty(shape).movedim(-1, 1);
  at::parallel_for(0, images.size(0) * layer.n_per_image(), 24, [&](int64_t begin, int64_t end) {
    convolve_patches(layer, {begin, end}, images.const_data_ptr<float>(), output.data_ptr<float>());
  });
  Shape padding = as_list(c.padding);
  if (c.is_volume()) padding.insert(padding.begin(), c.depth_padding);
  for (int64_t image = 0; image < images.size(0); ++image) {
    if (!is_uneven[image]) continue;
    const Shape ones(padding.size(), 1);
    const at::Tensor direct = run_convolution(take_rows(images, {image, image + 1}), c.weight,
                                              c.bias, {ones, padding, ones})[0];
    output[image].copy_(c.has_relu ? direct.relu_() : direct);
  }
  return output;
}

at::Tensor prepare_linear(const at::Tensor& weight) {
  if (weight.numel() <= kSmallLayer) return prepare_strips(weight);
  if (!at::hasMKLDNN()) return {};
  return call_onednn("mkldnn::_reorder_linear_weight", {weight.contiguous(), 256});
}

at::Tensor run_linear(const at::Tensor& input, const at::Tensor& prepared, const at::Tensor& bias,
                      bool has_relu) {
  if (!prepared.is_mkldnn()) return small_linear(input, prepared, bias, has_relu);
  TORCH_CHECK(!has_relu, "oneDNN's ReLU would hide a NaN");
  return call_onednn("mkldnn::_linear_pointwise",
                     {input, prepared, bias, "none", no_scalars(), {}});
}

at::Tensor prepare_convolution(const at::Tensor& weight, const ConvolutionShape& shape,
                               const Shape& input_shape) {
  if (!at::hasMKLDNN()) return {};
  return call_onednn("mkldnn::_reorder_convolution_weight",
                     {weight.contiguous(), shape.padding, shape.stride, shape.dilation,
                      shape.n_groups, input_shape});
}

at::Tensor run_convolution(const at::Tensor& input, const at::Tensor& prepared,
                           const at::Tensor& bias, const ConvolutionShape& shape) {
  if (!at::hasMKLDNN())
    return at::convolution(input, prepared, bias, shape.stride, shape.padding, shape.dilation,
                           false, 0, shape.n_groups);
  return call_onednn("mkldnn::_convolution_pointwise", {channels_last(input),
                                                        prepared,
                                                        bias,
                                                        shape.padding,
                                                        shape.stride,
                                                        shape.dilation,
                                                        shape.n_groups,
                                                        "none",
                                                        no_scalars(),
                                                        {}});
}

at::Tensor max_pool_channels_last(Pool pool, const at::Tensor& input) {
  const at::Tensor images = input.contiguous(at::MemoryFormat::ChannelsLast);
  pool.n_channels = images.size(1);
  for (int axis = 0; axis < 2; ++axis) {
    pool.input_size[axis] = images.size(2 + axis);
    pool.output_size[axis] =
        (pool.input_size[axis] + 2 * pool.padding[axis] - pool.window[axis]) / pool.stride[axis] +
        1;
  }
  at::Tensor output =
      at::empty({images.size(0), pool.n_channels, pool.output_size[0], pool.output_size[1]},
                images.options(), at::MemoryFormat::ChannelsLast);
  at::parallel_for(0, images.size(0), 1, [&](int64_t begin, int64_t end) {
    max_pool(pool, {begin, end}, images.const_data_ptr<float>(), output.data_ptr<float>());
  });
  return output;
}

}  // namespace dropcast
