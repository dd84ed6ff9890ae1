#include "kernels/line_convolution.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <deque>
#include <map>

#include "kernels/gemm_vector.h"

namespace dropcast {
namespace {

constexpr int64_t kRowsAtOnce = 48;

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

  int64_t reach() const { return dilation * (n_taps - 1) + 1; }

  int64_t output_size(int64_t n) const {
    return is_transposed ? (n - 1) * stride - 2 * padding + reach() + output_padding
                         : (n + 2 * padding - reach()) / stride + 1;
  }
};

/// How a layer's lines are cut into rows.
struct Bands {
  Bands(const at::Tensor& weight, const ConvolutionShape& shape)
      : is_diagonal(is_depthwise(weight, shape)),
        n_inputs(weight.size(shape.is_transposed || is_diagonal ? 0 : 1)),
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
    n_pixels = is_diagonal ? 1 : whole_units(16 / n_outputs, unit);
    step = line.is_transposed ? n_pixels / unit : n_pixels * line.stride;
    width = round_up(n_pixels * n_outputs, 16);
    for (int64_t pixel = 0; pixel < n_pixels; ++pixel) {
      for (int64_t tap = 0; tap < line.n_taps; ++tap) {
        if (const auto place = line.source(pixel, tap)) places[*place] = 0;
      }
    }
    for (int64_t number = 0; auto& entry : places) entry.second = number++;
  }

  /// The rows of the matrix for one of the `places`.
  int64_t height() const { return is_diagonal ? 1 : n_inputs; }
  /// Of the matrices for one line of the input.
  int64_t n_weights() const { return std::ssize(places) * height() * width; }

  std::array<KernelAxis, 3> axes;
  bool is_diagonal;
  int64_t n_inputs;
  int64_t n_outputs;
  int64_t n_pixels;                   ///< Of the output, in a row.
  int64_t step;                       ///< From one row to the next, in pixels of the input.
  int64_t width;                      ///< Of a row.
  std::map<int64_t, int64_t> places;  ///< The pixels that the first row reads, numbered.
};

/// A layer on inputs of one size. Lines are numbered through all planes of all images.
struct SizedLayer {
  SizedLayer(const LineLayer& given, const Shape& input_sizes)
      : layer(&given), bands(given.weight, given.shape), sizes(input_sizes) {
    for (int axis = 0; axis < 3; ++axis) made.push_back(bands.axes[axis].output_size(sizes[axis]));
    const int64_t n_before = std::max<int64_t>(-bands.places.begin()->first, 0);
    const int64_t n_read =
        (ceil_div(made[2], bands.n_pixels) - 1) * bands.step + bands.places.rbegin()->first + 1;
    lead = n_before * bands.n_inputs;
    // Diagonals read whole vectors.
    n_padded = lead + std::max(n_read, sizes[2]) * bands.n_inputs +
               (bands.is_diagonal ? bands.width - bands.n_inputs : 0);
    n_slots = std::min(sizes[0] * sizes[1],
                       (bands.axes[0].reach() - 1) * sizes[1] +
                           (bands.axes[0].reach() > 1 ? sizes[1] : bands.axes[1].reach()));
    for (const auto& [place, number] : bands.places) {
      const int64_t first = lead + place * bands.n_inputs;
      if (runs.empty() || bands.is_diagonal || runs.back().left + runs.back().n_terms != first)
        runs.push_back({first, number * bands.height() * bands.width, 0});
      runs.back().n_terms += bands.n_inputs;
    }
    biases = bands.n_pixels == 1 ? given.bias : given.bias.repeat(bands.n_pixels);
    describe_products();
  }

  void describe_products() {
    gemm = {.left_stride = bands.step * bands.n_inputs,
            .right = layer->prepared.const_data_ptr<float>(),
            .right_stride = bands.width,
            .output_stride = bands.n_pixels * bands.n_outputs,
            .bias = biases.const_data_ptr<float>()};
    function = layer->activation;
    if (function && function->kind == StepKind::kClamp) {
      gemm.low = function->a;
      gemm.high = function->b;
      function.reset();
    }
    const Range whole{0, made[2] / bands.n_pixels};
    const int64_t n_pieces = ceil_div(whole.size(), kRowsAtOnce);
    for (int64_t piece = 0; piece < n_pieces; ++piece)
      pieces.push_back(whole.share(piece, n_pieces));
    if (made[2] % bands.n_pixels != 0) pieces.push_back({whole.end, whole.end + 1});
  }

  int64_t n_in_source() const { return sizes[2] * bands.n_inputs; }
  int64_t n_in_result() const { return made[2] * bands.n_outputs; }

  /// Calls `visit(source, matrices)` for each line of the input that this one of the output reads.
  template <typename Visit>
  void for_each_source(int64_t line, const Visit& visit) const {
    const auto& [depth, height, width] = bands.axes;
    const int64_t plane = line / made[1];
    for (int64_t outer = 0; outer < depth.n_taps; ++outer) {
      const int64_t z = depth.source(plane % made[0], outer).value_or(-1);
      for (int64_t inner = 0; z >= 0 && z < sizes[0] && inner < height.n_taps; ++inner) {
        const int64_t y = height.source(line % made[1], inner).value_or(-1);
        if (y >= 0 && y < sizes[1])
          visit((plane / made[0] * sizes[0] + z) * sizes[1] + y, outer * height.n_taps + inner);
      }
    }
  }

  const LineLayer* layer;
  Bands bands;
  Shape sizes;  ///< Of the input, on three axes.
  Shape made;
  int64_t lead;      ///< The zeros before a line of the input.
  int64_t n_padded;  ///< The values in such a line, with all of its zeros.
  /// The sources of one output line are less than this far apart.
  int64_t n_slots;
  std::vector<Gemm::Part> runs;       ///< The terms of one source line.
  at::Tensor biases;                  ///< For a row.
  Gemm gemm;                          ///< What all products have in common.
  std::optional<ChainStep> function;  ///< The activation, unless the products apply it.
  std::vector<Range> pieces;  ///< The rows of each product. A last row with fewer pixels is alone.
};

/// One thread's run of a layer. It keeps line `i` of its input in slot `i % n_slots`, and gets a
/// missing one from the layer before, or else from `input`.
class LineMaker {
 public:
  LineMaker(const SizedLayer& sized, LineMaker* before, const float* input)
      : sized_(sized), before_(before), input_(input), stride_(round_up(sized.n_padded, 16)) {
    parts_.reserve(1);  // Without any, the sum must still be over the parts.
    if (before == nullptr && sized.n_padded == sized.n_in_source()) return;
    held_.assign(sized.n_slots, -1);
    memory_ = at::empty({sized.n_slots, stride_});
    slots_ = memory_.data_ptr<float>();
    for (int64_t slot = 0; slot < sized.n_slots; ++slot) {
      float* line = slots_ + slot * stride_;
      std::fill_n(line, sized.lead, 0);
      std::fill(line + sized.lead + sized.n_in_source(), line + stride_, 0);
    }
  }

  void make(int64_t line, float* target) {
    const Bands& bands = sized_.bands;
    sources_.clear();
    sized_.for_each_source(
        line, [&](int64_t source, int64_t matrices) { sources_.emplace_back(source, matrices); });
    if (before_ != nullptr && !sources_.empty()) fetch_up_to(std::ranges::max(sources_).first);
    parts_.clear();
    for (const auto& [source, matrices] : sources_) {
      const int64_t left = fetch(source);
      for (const Gemm::Part& run : sized_.runs)
        parts_.push_back({left + run.left, matrices * bands.n_weights() + run.right, run.n_terms});
    }
    const int64_t n_values = sized_.n_in_result();
    const float* left = slots_ != nullptr ? slots_ : input_;
    Gemm gemm = sized_.gemm;
    gemm.parts = parts_.data();
    gemm.n_parts = std::ssize(parts_);
    for (const Range rows : sized_.pieces) {
      const int64_t first = rows.begin * gemm.output_stride;
      gemm.n_rows = rows.size();
      gemm.n_columns = std::min(gemm.output_stride, n_values - first);
      gemm.left = left + rows.begin * gemm.left_stride;
      gemm.output = target + first;
      (bands.is_diagonal ? multiply_diagonals : multiply)(gemm);
      if (sized_.function) apply_step(*sized_.function, gemm.output, gemm.n_rows * gemm.n_columns);
    }
  }

 private:
  /// The layer before must make its lines in order. Asked for those of a dilated or a deep kernel
  /// in turn, it would lose its own sources each time, and so would each layer before it.
  void fetch_up_to(int64_t last) {
    const int64_t image_start = last - last % (sized_.sizes[0] * sized_.sizes[1]);
    next_ = std::max({next_, image_start, last - sized_.n_slots + 1});
    for (; next_ <= last; ++next_) fetch(next_);
  }

  /// Where the padded line starts.
  int64_t fetch(int64_t line) {
    const int64_t n = sized_.n_in_source();
    if (slots_ == nullptr) return line * n;
    const int64_t slot = line % sized_.n_slots;
    if (std::exchange(held_[slot], line) != line) {
      float* target = slots_ + slot * stride_ + sized_.lead;
      if (before_ != nullptr) {
        before_->make(line, target);
      } else {
        std::copy_n(input_ + line * n, n, target);
      }
    }
    return slot * stride_;
  }

  const SizedLayer& sized_;
  LineMaker* before_;
  const float* input_;
  int64_t stride_;
  at::Tensor memory_;
  float* slots_ = nullptr;  ///< Null where the input needs no zeros, and is read in place.
  Shape held_;
  int64_t next_ = 0;  ///< The line after the last that the layer before has made.
  std::vector<std::pair<int64_t, int64_t>> sources_;  ///< As `for_each_source` gives them.
  std::vector<Gemm::Part> parts_;
};

/// Looks only at the first channel of each pixel.
bool has_nan(const float* line, int64_t n_pixels, int64_t n_channels) {
  bool is_found = false;
  for (int64_t i = 0; i < n_pixels; ++i) is_found |= std::isnan(line[i * n_channels]);
  return is_found;
}

at::Tensor convolve_with_aten(at::Tensor images, const std::vector<LineLayer>& layers) {
  for (const LineLayer& layer : layers) {
    const ConvolutionShape& shape = layer.shape;
    images = channels_last(at::convolution(images, layer.weight, layer.bias, shape.stride,
                                           shape.padding, shape.dilation, shape.is_transposed,
                                           shape.output_padding, shape.n_groups));
    if (layer.activation) apply_step(*layer.activation, images.data_ptr<float>(), images.numel());
  }
  return images;
}

}  // namespace

bool is_depthwise(const at::Tensor& weight, const ConvolutionShape& shape) {
  return !shape.is_transposed && shape.n_groups > 1 && weight.size(0) == shape.n_groups &&
         weight.size(1) == 1;
}

bool is_pointwise(const at::Tensor& weight, const ConvolutionShape& shape) {
  const size_t n_axes = shape.stride.size();
  return !shape.is_transposed && weight.numel() == weight.size(0) * weight.size(1) &&
         shape.stride == Shape(n_axes, 1) && shape.padding == Shape(n_axes, 0);
}

at::Tensor prepare_lines(const at::Tensor& weight, const ConvolutionShape& shape) {
  constexpr int64_t kMostValues = 1 << 17;
  const Bands bands(weight, shape);
  const auto& [depth, height, line] = bands.axes;
  if (bands.is_diagonal) return pad_last_axis(weight.flatten(1).t(), 16);
  if (shape.n_groups != 1 || depth.n_taps * height.n_taps * bands.n_weights() > kMostValues)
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

at::Tensor convolve_lines(const at::Tensor& input, const std::vector<LineLayer>& layers) {
  const at::Tensor lines = input.movedim(1, -1).contiguous();
  Shape sizes = {1, 1, 1};
  std::copy_backward(input.sizes().begin() + 2, input.sizes().end(), sizes.end());
  int64_t n_images = input.size(0);
  Shape shape = with_rows(n_images, input.sizes().slice(2));
  // Where pixels don't meet, short lines may be joined.
  const bool is_by_pixel = std::ranges::all_of(
      layers, [](const LineLayer& layer) { return is_pointwise(layer.weight, layer.shape); });
  for (int64_t* outer : {&sizes[1], &sizes[0], &n_images}) {
    if (is_by_pixel && sizes[2] < kRowsAtOnce && *outer > 0) sizes[2] *= std::exchange(*outer, 1);
  }
  std::vector<SizedLayer> stack;
  int64_t n_channels = input.size(1);
  int64_t n_products = 0;  // About, for a line.
  for (const LineLayer& layer : layers) {
    const SizedLayer& sized = stack.emplace_back(layer, sizes);
    TORCH_CHECK(n_channels == sized.bands.n_inputs, "a convolution's input has the wrong channels");
    n_channels = sized.bands.n_outputs;
    sizes = sized.made;
    n_products += ceil_div(sizes[2], sized.bands.n_pixels) * layer.prepared.numel();
  }
  if (!is_by_pixel) shape = with_rows(n_images, at::IntArrayRef(sizes).slice(5 - input.dim()));
  shape.push_back(n_channels);
  const at::Tensor output = at::empty(shape);
  // A band's zeros turn an infinity or a NaN into NaNs in all channels of pixels that don't read
  // it, which may be another row's. Later layers pass those on.
  const bool has_zeros =
      std::ranges::any_of(stack, [](const SizedLayer& sized) { return sized.bands.n_pixels > 1; });
  std::atomic<bool> may_have_spread = false;
  const auto convolve_some = [&](int64_t begin, int64_t end) {
    std::deque<LineMaker> makers;
    for (const SizedLayer& sized : stack)
      makers.emplace_back(sized, makers.empty() ? nullptr : &makers.back(),
                          lines.const_data_ptr<float>());
    for (int64_t line = begin; line < end; ++line) {
      float* target = output.data_ptr<float>() + line * stack.back().n_in_result();
      makers.back().make(line, target);
      if (has_zeros && has_nan(target, sizes[2], n_channels)) may_have_spread = true;
    }
  };
  at::parallel_for(0, n_images * sizes[0] * sizes[1], ceil_div(1 << 20, n_products), convolve_some);
  return may_have_spread ? convolve_with_aten(input, layers) : output.movedim(-1, 1);
}

}  // namespace dropcast
