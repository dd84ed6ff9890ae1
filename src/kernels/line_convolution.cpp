#include "kernels/line_convolution.h"

#include <ATen/Parallel.h>

#include <map>

#include "kernels/gemm_vector.h"

namespace dropcast {
namespace {

struct KernelAxis {
  int64_t n_taps = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;
  int64_t output_padding = 0;
  bool is_transposed = false;

  /// The place that the tap reads for that output, if any. It may lie outside the input.
  std::optional<int64_t> source(int64_t output, int64_t tap) const {
    if (!is_transposed) return output * stride + tap * dilation - padding;
    const int64_t spread = output + padding - tap * dilation;
    return spread % stride == 0 ? std::optional(spread / stride) : std::nullopt;
  }

  int64_t output_size(int64_t n) const {
    const int64_t reach = dilation * (n_taps - 1) + 1;
    return is_transposed ? (n - 1) * stride - 2 * padding + reach + output_padding
                         : (n + 2 * padding - reach) / stride + 1;
  }
};

/// How a layer's lines are cut into rows.
struct Bands {
  Bands(const at::Tensor& weight, const ConvolutionShape& shape)
      : n_inputs(weight.size(shape.is_transposed ? 0 : 1)),
        n_outputs(weight.size(shape.is_transposed ? 1 : 0)) {
    for (size_t i = 0, first = 3 - shape.stride.size(); i < shape.stride.size(); ++i) {
      axes.at(first + i) = {weight.size(2 + static_cast<int64_t>(i)),
                            shape.stride[i],
                            shape.padding[i],
                            shape.dilation[i],
                            shape.is_transposed ? shape.output_padding[i] : 0,
                            shape.is_transposed};
    }
    const KernelAxis& line = axes[2];
    const int64_t unit = line.is_transposed ? line.stride : 1;
    n_pixels = whole_units(16 / n_outputs, unit);
    step = line.is_transposed ? n_pixels / unit : n_pixels * line.stride;
    width = round_up(n_pixels * n_outputs, 16);
    for (int64_t pixel = 0; pixel < n_pixels; ++pixel) {
      for (int64_t tap = 0; tap < line.n_taps; ++tap) {
        if (const auto place = line.source(pixel, tap)) places[*place] = 0;
      }
    }
    for (int64_t number = 0; auto& entry : places) entry.second = number++;
  }

  int64_t n_terms() const { return std::ssize(places) * n_inputs; }

  std::array<KernelAxis, 3> axes;
  int64_t n_inputs;
  int64_t n_outputs;
  int64_t n_pixels;                   ///< Of the output, in a row.
  int64_t step;                       ///< From one row to the next, in pixels of the input.
  int64_t width;                      ///< Of a row.
  std::map<int64_t, int64_t> places;  ///< The pixels that the first row reads, numbered.
};

/// [images, depth, height, width, channels], with zeros before and after each line.
at::Tensor padded_lines(const at::Tensor& input, int64_t n_before, int64_t length) {
  at::Tensor lines = input.movedim(1, -1);
  while (lines.dim() < 5) lines = lines.unsqueeze(1);
  if (n_before == 0 && length <= lines.size(3)) return lines.contiguous();
  Shape shape = lines.sizes().vec();
  shape[3] = std::max(length, n_before + lines.size(3));
  at::Tensor padded = at::empty(shape);
  padded.slice(3, 0, n_before).zero_();
  padded.narrow(3, n_before, lines.size(3)).copy_(lines);
  padded.slice(3, n_before + lines.size(3)).zero_();
  return padded;
}

}  // namespace

at::Tensor prepare_lines(const at::Tensor& weight, const ConvolutionShape& shape) {
  constexpr int64_t kMostValues = 1 << 17;
  const Bands bands(weight, shape);
  const auto& [depth, height, line] = bands.axes;
  if (shape.n_groups != 1 ||
      depth.n_taps * height.n_taps * bands.n_terms() * bands.width > kMostValues)
    return {};
  const at::Tensor taps = (shape.is_transposed ? weight : weight.transpose(0, 1))
                              .reshape({bands.n_inputs, bands.n_outputs, -1, line.n_taps})
                              .permute({3, 2, 0, 1});
  at::Tensor prepared =
      at::zeros({taps.size(1), std::ssize(bands.places), bands.n_inputs, bands.width});
  for (int64_t pixel = 0; pixel < bands.n_pixels; ++pixel) {
    for (int64_t tap = 0; tap < line.n_taps; ++tap) {
      if (const auto place = line.source(pixel, tap))
        prepared.select(1, bands.places.at(*place))
            .narrow(2, pixel * bands.n_outputs, bands.n_outputs)
            .copy_(taps[tap]);
    }
  }
  return prepared;
}

at::Tensor convolve_lines(const at::Tensor& input, const at::Tensor& prepared,
                          const at::Tensor& weight, const at::Tensor& bias,
                          const ConvolutionShape& shape) {
  constexpr int64_t kRowsAtOnce = 48;
  const Bands bands(weight, shape);
  TORCH_CHECK(input.size(1) == bands.n_inputs, "a convolution's input has the wrong channels");
  Shape sizes = {1, 1, 1};
  std::copy_backward(input.sizes().begin() + 2, input.sizes().end(), sizes.end());
  const Shape made = {bands.axes[0].output_size(sizes[0]), bands.axes[1].output_size(sizes[1]),
                      bands.axes[2].output_size(sizes[2])};
  const int64_t n_rows = ceil_div(made[2], bands.n_pixels);
  const int64_t n_before = std::max<int64_t>(-bands.places.begin()->first, 0);
  const at::Tensor lines = padded_lines(
      input, n_before, n_before + (n_rows - 1) * bands.step + bands.places.rbegin()->first + 1);
  const int64_t line_length = lines.size(3) * bands.n_inputs;
  std::vector<Gemm::Part> runs;
  for (const auto& [place, number] : bands.places) {
    const int64_t first = (n_before + place) * bands.n_inputs;
    if (runs.empty() || runs.back().left + runs.back().n_terms != first)
      runs.push_back({first, number * bands.n_inputs * bands.width, 0});
    runs.back().n_terms += bands.n_inputs;
  }
  Shape output_shape = with_rows(input.size(0), at::IntArrayRef(made).slice(5 - input.dim()));
  output_shape.push_back(bands.n_outputs);
  const at::Tensor output = at::empty(output_shape);
  const at::Tensor biases = bias.repeat(bands.n_pixels);

  const auto parts_for = [&](int64_t line, std::vector<Gemm::Part>& parts) {
    parts.clear();
    for (int64_t outer = 0; outer < bands.axes[0].n_taps; ++outer) {
      const int64_t z = bands.axes[0].source(line / made[1] % made[0], outer).value_or(-1);
      for (int64_t inner = 0; z >= 0 && z < sizes[0] && inner < bands.axes[1].n_taps; ++inner) {
        const int64_t y = bands.axes[1].source(line % made[1], inner).value_or(-1);
        if (y < 0 || y >= sizes[1]) continue;
        const int64_t left =
            ((line / made[1] / made[0] * sizes[0] + z) * sizes[1] + y) * line_length;
        const int64_t right =
            (outer * bands.axes[1].n_taps + inner) * bands.n_terms() * bands.width;
        for (const Gemm::Part& run : runs)
          parts.push_back({left + run.left, right + run.right, run.n_terms});
      }
    }
  };
  const int64_t n_in_row = bands.n_pixels * bands.n_outputs;
  const int64_t n_in_line = made[2] * bands.n_outputs;
  const auto convolve_some = [&](int64_t begin, int64_t end) {
    std::vector<Gemm::Part> parts(1);
    std::vector<float> sums(kRowsAtOnce * bands.width);
    const float* added = biases.const_data_ptr<float>();
    for (int64_t line = begin; line < end; ++line) {
      parts_for(line, parts);
      float* target = output.data_ptr<float>() + line * n_in_line;
      for (int64_t first = 0; first < n_rows; first += kRowsAtOnce) {
        const int64_t stride = bands.step * bands.n_inputs;
        const int64_t n = std::min(kRowsAtOnce, n_rows - first);
        multiply({n, 0, bands.width, lines.const_data_ptr<float>() + first * stride, stride,
                  prepared.const_data_ptr<float>(), bands.width, sums.data(), bands.width,
                  parts.data(), std::ssize(parts)});
        for (int64_t row = 0; row < n; ++row) {
          const int64_t offset = (first + row) * n_in_row;
          const int64_t n_values = std::min(n_in_row, n_in_line - offset);
          const float* sum = &sums[row * bands.width];
#pragma omp simd
          for (int64_t i = 0; i < n_values; ++i) target[offset + i] = sum[i] + added[i];
        }
      }
    }
  };
  at::parallel_for(0, input.size(0) * made[0] * made[1],
                   ceil_div(1 << 20, n_rows * prepared.numel()), convolve_some);
  return output.movedim(-1, 1);
}

}  // namespace dropcast
