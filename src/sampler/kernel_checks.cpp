#include "sampler/kernel_checks.h"

#include <set>

#include "kernels/attention.h"
#include "kernels/chain.h"
#include "kernels/fused_attention.h"
#include "kernels/gpu_layers.h"
#include "sampler/moments.h"
#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Each check throws if the GPU is wrong.
class KernelChecks {
 public:
  KernelChecks(at::Device device, const Graph& model, Arithmetic arithmetic)
      : device_(device), model_(model) {
    gpu_tile_.device = device;
    gpu_tile_.row_ids = host_tile_.row_ids.to(device);
    if (is_16_bits(arithmetic))
      dtypes_.insert(arithmetic == Arithmetic::kHalf ? at::kHalf : at::kBFloat16);
    for (const Type& type : model.types) {
      if (type.dtype == at::kHalf || type.dtype == at::kBFloat16) dtypes_.insert(type.dtype);
    }
  }

  bool uses(std::initializer_list<std::string_view> ops) const {
    return std::ranges::any_of(model_.nodes, [&](const Node& node) { return node.is_any(ops); });
  }

  void chains() const {
    for (const at::ScalarType dtype : with_float()) {
      for (const int64_t width : {37, 40, 800}) check_chain(dtype, width);
    }
  }

  void group_norms() const {
    for (const at::ScalarType dtype : with_float()) {
      for (const int64_t n_channels : {6, 24}) {
        const at::Tensor x = numbers({2, n_channels, 1100}, dtype) + 3;
        const at::Tensor weight = numbers({n_channels});
        const auto [scales, offsets] = group_norm_scales(there(x), there(weight.flip(0)),
                                                         there(weight), there(-weight), 3, 1e-3);
        const at::Tensor wide = x.to(at::kFloat);
        expect(wide * scales.cpu() + offsets.cpu(),
               at::group_norm(wide + weight.flip(0).unsqueeze(1), 3, weight, -weight, 1e-3));
      }
    }
  }

  void attention() const {
    for (const at::ScalarType dtype : with_float()) {
      for (const int64_t width : {24, 64, 72}) check_attention(dtype, width);
    }
  }

  void wide_products() const {
    for (const at::ScalarType dtype : dtypes_) {
      const at::Tensor x = numbers({5, 24}, dtype);
      const at::Tensor weight = numbers({16, 24}, dtype);
      expect(wide_product(there(x), there(weight), 10, 1),
             at::linear(x.to(at::kFloat), weight.to(at::kFloat)).narrow(1, 0, 10));
    }
  }

  void split_products() const {
    const auto split = [&](const at::Tensor& x, Format format) {
      return run_chain(
          {{{.operand = there(x)}, {.kind = StepKind::kStore, .format = format}}, {}, {}, 1},
          gpu_tile_)[0];
    };
    const at::Tensor x = numbers({5, 72});
    const at::Tensor weight = numbers({16, 72});
    expect(wide_product(split(x, Format::kSplitBFloat),
                        split_weight(there(weight), 1, Format::kSplitBFloat), 16, 1),
           at::linear(x, weight));
    if (!uses({"convolution"})) return;
    const at::Tensor images = numbers({2, 16, 7, 9});
    const at::Tensor taps = numbers({16, 16, 3, 3});
    expect(convolve(split(images, Format::kSplitTf32),
                    split_weight(there(taps), 1, Format::kSplitTf32), shape_for(2), true),
           at::conv2d(images, taps, {}, 1, 1));
  }

  void fused_relu() const {
    std::set<int64_t> ranks;
    for (const Node& node : model_.nodes) {
      if (node.is("convolution")) ranks.insert(model_.type(node).rank());
    }
    for (const at::ScalarType dtype : dtypes_) {
      for (const int64_t rank : ranks) check_fused_relu(dtype, rank - 2);
    }
  }

  void statistics() const {
    check_statistics({3, 37, false, true}, 5);
    check_statistics({37, 3, true, false}, 5);
    check_statistics({1, 3, false, true}, 35);
  }

 private:
  /// Fixed numbers from -1 to 1, in no pattern that a stride would follow.
  static at::Tensor numbers(const Shape& shape, at::ScalarType dtype = at::kFloat) {
    const at::Tensor places = at::arange(1, c10::multiply_integers(shape) + 1, at::kDouble);
    return places.square().remainder(1009).sin().view(shape).to(dtype);
  }
  static ConvolutionShape shape_for(int64_t n_axes) {
    const Shape ones(n_axes, 1);
    return {ones, ones, ones, false, Shape(n_axes, 0)};
  }
  at::Tensor there(const at::Tensor& tensor) const { return tensor.to(device_); }
  std::set<at::ScalarType> with_float() const {
    std::set<at::ScalarType> all = dtypes_;
    all.insert(at::kFloat);
    return all;
  }

  static void expect(const at::Tensor& actual, const at::Tensor& expected) {
    const at::ScalarType dtype = actual.scalar_type();
    const double most = dtype == at::kHalf ? 2e-3 : dtype == at::kBFloat16 ? 2e-2 : 3e-5;
    const double distance = relative_distance(actual.cpu(), expected);
    if (!(distance <= most)) fail("it is off by {:.2g}", distance);
  }

  void check_chain(at::ScalarType dtype, int64_t width) const {
    const at::Tensor shared = numbers({2, 3, width}, dtype);
    const at::Tensor bias = numbers({width});
    const at::Tensor other = numbers({host_tile_.batch_size(), 3, width}, dtype);
    const bool normalises = width != 40;
    Chain chain{{{.operand = there(shared), .is_shared = true},
                 {StepKind::kAdd, there(bias), -2},
                 {StepKind::kGelu},
                 {StepKind::kMask},
                 {StepKind::kMultiply, there(other)},
                 {normalises ? StepKind::kLayerNorm : StepKind::kSilu, {}, 1e-3F},
                 {.kind = StepKind::kStore, .format = format_of(dtype)}},
                stream_,
                plain_drop(0.3)};
    chain.drop.stratum = normalises ? 0 : 16;
    const at::Tensor masked = apply_dropout(
        at::gelu(shared.to(at::kFloat).repeat_interleave(host_tile_.n_samples, 0) - 2 * bias),
        stream_, chain.drop, host_tile_);
    expect(run_chain(chain, gpu_tile_)[0],
           normalises ? at::layer_norm(masked * other, {width}, {}, {}, 1e-3)
                      : at::silu(masked * other));
  }

  void check_attention(at::ScalarType dtype, int64_t width) const {
    Tile host = host_tile_;
    host.n_samples = 1;
    Tile tile = gpu_tile_;
    tile.n_samples = 1;
    const at::Tensor query = numbers({2, 1, 19, width}, dtype);
    const at::Tensor key = numbers({2, 1, 70, width}, dtype) * 2;
    const at::Tensor value = key.flip(2);
    const at::Tensor flags = numbers({2, 1, 1, 70}) > -0.8;
    const Drop drop = plain_drop(0.3);
    expect(
        attend_fused({.query = there(query),
                      .key = there(key),
                      .value = there(value),
                      .flags = there(flags),
                      .scale = 0.25F,
                      .stream = stream_,
                      .drop = drop},
                     tile),
        attend({query.to(at::kDouble), key, value.to(at::kDouble), flags, 0.0, false, 0.25, false},
               stream_, drop, host));
  }

  void check_fused_relu(at::ScalarType dtype, int64_t n_axes) const {
    const auto images = [&](int64_t n, int64_t side) {
      Shape shape(n_axes + 2, side);
      shape[0] = n;
      shape[1] = 8;
      return numbers(shape, dtype);
    };
    const at::Tensor x = images(2, 5);
    const at::Tensor taps = images(8, 3);
    const at::Tensor bias = numbers({8}, dtype);
    const ConvolutionShape shape = shape_for(n_axes);
    const at::Tensor sums =
        at::convolution(x.to(at::kFloat), taps.to(at::kFloat), bias.to(at::kFloat), shape.stride,
                        shape.padding, shape.dilation, false, shape.output_padding, 1);
    expect(convolve_with_relu(there(x), there(taps), there(bias), {}, shape), sums.relu());
    expect(convolve_with_relu(there(x), there(taps), there(bias), there(x), shape),
           (sums + x).relu());
  }

  void check_statistics(const ClassLayout& layout, int64_t n_samples) const {
    const int64_t axis = layout.has_classes_first ? 2 : 3;
    const at::Tensor logits =
        3 * numbers({2, n_samples, layout.n_units, layout.n_classes}).movedim(3, axis);
    const at::Tensor p = logits.softmax(axis);
    Tensors parts{p.flatten(2), at::special_entr(p).sum(axis)};
    if (layout.has_votes)
      parts.push_back(at::zeros_like(p).scatter_(axis, p.argmax(axis, true), 1).flatten(2));
    expect(Moments::of_softmax(there(logits), layout).values,
           Moments::of(at::cat(parts, 2)).values);
  }

  at::Device device_;
  const Graph& model_;
  std::set<at::ScalarType> dtypes_;  ///< Of 16 bits, that the plan may have.
  Stream stream_{3, Layout{}};
  /// The samples lie across two blocks, and a row's id does not fit 31 bits.
  Tile host_tile_{at::kCPU, 2, 5, 13, 11, at::tensor({int64_t{4}, int64_t{3'000'000'000}})};
  Tile gpu_tile_ = host_tile_;
};

}  // namespace

std::vector<std::string> check_gpu_kernels(const Gpu& gpu, const Graph& model,
                                           Arithmetic arithmetic, Kernels& kernels) {
  const KernelChecks checks(gpu.device(), model, arithmetic);
  std::vector<std::string> reasons(kKernelNames.size());
  const auto check = [&](Kernel kernel, bool has_use, int least_generation,
                         void (KernelChecks::*run)() const) {
    std::string& reason = reasons[static_cast<size_t>(kernel)];
    if (!has_use) return;
    if (gpu.generation < least_generation) {
      reason = fmt::format("{} is older than compute capability {}.0", gpu.name, least_generation);
      return;
    }
    try {
      (checks.*run)();
      kernels.set(kernel, true);
    } catch (const std::exception& error) {
      const std::string message = message_of(error);
      reason = fmt::format("its check has failed on {}: {}", gpu.name,
                           message.substr(0, message.find('\n')));
    }
  };
  kernels = {};
  check(Kernel::kStatistics, true, 0, &KernelChecks::statistics);
  check(Kernel::kChains, true, 0, &KernelChecks::chains);
  if (!kernels.has(Kernel::kChains)) return reasons;
  const bool narrows = is_16_bits(arithmetic);
  check(Kernel::kGroupNorms, checks.uses({"group_norm", "instance_norm"}), 0,
        &KernelChecks::group_norms);
  check(Kernel::kAttention,
        checks.uses({"dropcast::attention", "scaled_dot_product_attention"}) ||
            (checks.uses({"softmax"}) && checks.uses({"matmul", "einsum"})),
        Gpu::kAmpere, &KernelChecks::attention);
  check(Kernel::kWideProducts, narrows, 0, &KernelChecks::wide_products);
  check(Kernel::kSplitProducts, true, Gpu::kAmpere, &KernelChecks::split_products);
  check(Kernel::kFusedRelu, narrows && checks.uses({"convolution"}), 0, &KernelChecks::fused_relu);
  return reasons;
}

}  // namespace dropcast
