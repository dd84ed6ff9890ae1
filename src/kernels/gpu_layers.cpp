#include "kernels/gpu_layers.h"

#include "kernels/chain.h"
#include "kernels/group_norm_kernel.h"

namespace dropcast {
namespace {

/// ATen knows channels-last only in 2D and 3D, so a signal is an image of one line.
at::Tensor for_cudnn(const at::Tensor& images) {
  const at::Tensor lines = channels_last(images).movedim(1, -1);
  return (images.dim() == 3 ? lines.unsqueeze(1) : lines).movedim(-1, 1);
}

void add_line_axis(ConvolutionShape& shape) {
  if (shape.stride.size() > 1) return;
  for (Shape* sizes : {&shape.stride, &shape.dilation}) sizes->insert(sizes->begin(), 1);
  for (Shape* sizes : {&shape.padding, &shape.output_padding}) sizes->insert(sizes->begin(), 0);
}

at::Tensor like(const at::Tensor& images, const at::Tensor& result) {
  return images.dim() == 3 ? result.squeeze(2) : result;
}

}  // namespace

at::Tensor channels_last(const at::Tensor& images) {
  const at::Tensor lines = images.movedim(1, -1).contiguous();
  // ATen tells the layout by the strides, which an axis of one place leaves free.
  return lines.view(-1).view(lines.sizes()).movedim(-1, 1);
}

at::Tensor convolve(const at::Tensor& images, const at::Tensor& weight, ConvolutionShape shape,
                    bool allows_tf32) {
  add_line_axis(shape);
  return like(images,
              at::_convolution(for_cudnn(images), for_cudnn(weight), {}, shape.stride,
                               shape.padding, shape.dilation, shape.is_transposed,
                               shape.output_padding, shape.n_groups, /*benchmark=*/false,
                               /*deterministic=*/true, /*cudnn_enabled=*/true, allows_tf32));
}

at::Tensor convolve_with_relu(const at::Tensor& images, const at::Tensor& weight,
                              const at::Tensor& bias, const at::Tensor& residual,
                              ConvolutionShape shape) {
  add_line_axis(shape);
  const at::Tensor input = for_cudnn(images);
  const at::Tensor kernel = for_cudnn(weight);
  return like(images,
              residual.defined()
                  ? at::cudnn_convolution_add_relu(input, kernel, for_cudnn(residual), 1, bias,
                                                   shape.stride, shape.padding, shape.dilation,
                                                   shape.n_groups)
                  : at::cudnn_convolution_relu(input, kernel, bias, shape.stride, shape.padding,
                                               shape.dilation, shape.n_groups));
}

at::Tensor wide_product(const at::Tensor& input, const at::Tensor& weight, int64_t n_outputs,
                        int64_t axis) {
  const at::Tensor lines = input.movedim(axis, -1);
  Shape shape = lines.sizes().vec();
  shape.back() = weight.size(0);
  return at::mm(lines.reshape({-1, weight.size(1)}), weight.t(), at::kFloat)
      .view(shape)
      .narrow(-1, 0, n_outputs)
      .movedim(-1, axis);
}

at::Tensor pool_whole_windows(const at::Tensor& images, const Shape& window) {
  at::Tensor windows = images.movedim(1, -1);
  Shape axes;
  for (const int64_t size : window) {
    const int64_t axis = 2 * std::ssize(axes) + 1;
    const int64_t n = windows.size(axis) / size;
    windows = windows.narrow(axis, 0, n * size).unflatten(axis, {n, size});
    axes.push_back(axis + 1);
  }
  return windows.amax(axes).movedim(-1, 1);
}

std::pair<at::Tensor, at::Tensor> group_norm_scales(const at::Tensor& images,
                                                    const at::Tensor& shift,
                                                    const at::Tensor& weight,
                                                    const at::Tensor& bias, int64_t n_groups,
                                                    double epsilon) {
  const at::Tensor lines = channels_last(images);
  const int64_t n_items = images.size(0);
  const int64_t n_channels = images.size(1);
  const int64_t n_lines = images.numel() / n_items / n_channels;
  Shape shape(images.dim(), 1);
  shape[0] = n_items;
  shape[1] = n_channels;
  const at::Tensor pieces = at::empty(
      {n_items, n_channels, ceil_div(n_lines, GroupScales::kPieceLines), 2}, shift.options());
  const at::Tensor scales = at::empty(shape, shift.options());
  const at::Tensor offsets = at::empty(shape, shift.options());
  (images.is_cpu() ? group_scales_on_cpu : group_scales_on_gpu)(
      {lines.const_data_ptr(), format_of(lines.scalar_type()), n_items, n_lines, n_channels,
       n_groups, epsilon, shift.const_data_ptr<float>(), weight.const_data_ptr<float>(),
       bias.const_data_ptr<float>(), pieces.data_ptr<float>(), scales.data_ptr<float>(),
       offsets.data_ptr<float>()});
  return {scales, offsets};
}

}  // namespace dropcast
