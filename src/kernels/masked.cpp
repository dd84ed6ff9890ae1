#include "kernels/masked.h"

#include <ATen/Parallel.h>

#include <numeric>

#include "kernels/gemm_vector.h"
#include "kernels/subset_sum_vector.h"
#include "random/drop_vector.h"

namespace dropcast {
namespace {

/// The terms of one row at a time, and which samples have each.
class RowTerms {
 public:
  RowTerms(const Draw& draw, const Drop& drop)
      : draw_(draw),
        drop_(drop),
        stride_(draw.n_inner + kVectorSlack),
        all_ids_(draw.n_inner),
        ids_(stride_),
        terms_(stride_),
        scales_(stride_),
        bits_(ceil_div(draw.n_samples, kWordSamples) * stride_) {
    fill_ids(draw.ids, 0, draw.n_inner, all_ids_.data());
  }

  /// Takes the elements of `values` that are not zero.
  SubsetSums draw(int64_t row, const float* values) {
    const auto scale = static_cast<float>(drop_.scale);
    size_t n = 0;
    for (int32_t i = 0; i < std::ssize(all_ids_); ++i) {
      terms_[n] = i;
      n += values[i] != 0 ? 1 : 0;
    }
    for (size_t i = 0; i < n; ++i) {
      ids_[i] = all_ids_[terms_[i]];
      scales_[i] = values[terms_[i]] * scale;
    }
    const Range samples{draw_.first_sample, draw_.first_sample + draw_.n_samples};
    for (int64_t word = 0; word * kWordSamples < samples.size(); ++word) {
      draw_bits(draw_.key, drop_, draw_.row_id(row), samples.piece(word, kWordSamples), ids_.data(),
                static_cast<int64_t>(n), &bits_[word * stride_]);
    }
    return {{terms_.data(), n}, scales_.data(), bits_.data(), stride_, draw_.n_samples};
  }

 private:
  const Draw& draw_;
  const Drop& drop_;
  int64_t stride_;
  std::vector<uint64_t> all_ids_;
  std::vector<uint64_t> ids_;
  std::vector<int32_t> terms_;
  std::vector<float> scales_;
  std::vector<uint32_t> bits_;
};

/// Writes the pixels under the kernel at each of its places on one padded channel.
void copy_patches(const Convolution& c, const float* image, int64_t line, Pair size,
                  float* patches) {
  const Pair kernel = c.kernel();
  std::vector<int64_t> taps;
  taps.reserve(kernel[0] * kernel[1]);
  for (int64_t y = 0; y < kernel[0]; ++y) {
    for (int64_t x = 0; x < kernel[1]; ++x)
      taps.push_back(y * c.dilation[0] * line + x * c.dilation[1]);
  }
  for (int64_t y = 0; y < size[0]; ++y) {
    for (int64_t x = 0; x < size[1]; ++x) {
      const float* corner = image + y * c.stride[0] * line + x * c.stride[1];
      for (const int64_t tap : taps) *patches++ = corner[tap];
    }
  }
}

}  // namespace

MaskedLinear MaskedLinear::prepare(const at::Tensor& weight, const at::Tensor& bias,
                                   bool has_relu) {
  return {pad_last_axis(weight.t(), kPanel).unflatten(1, {-1, kPanel}).transpose(0, 1).contiguous(),
          pad_last_axis(bias, kPanel), weight.size(0), has_relu};
}

at::Tensor MaskedLinear::operator()(const at::Tensor& shared, const Stream& stream,
                                    const Drop& drop, const Tile& tile) const {
  const at::Tensor input = shared.contiguous();
  const Draw draw = describe_draw(stream, tile, input, true);
  TORCH_CHECK(draw.n_inner == panels.size(1), "a linear layer's input has the wrong size");
  at::Tensor output = at::empty({tile.batch_size(), n_outputs}, input.options());
  at::parallel_for(0, tile.n_rows, 1, [&](int64_t begin, int64_t end) {
    RowTerms terms(draw, drop);
    for (int64_t row = begin; row < end; ++row) {
      SubsetSums sums = terms.draw(row, input.const_data_ptr<float>() + row * draw.n_inner);
      sums.matrix = panels.const_data_ptr<float>();
      sums.panel_stride = draw.n_inner * kPanel;
      sums.n_columns = n_outputs;
      sums.bias = bias.const_data_ptr<float>();
      sums.has_relu = has_relu;
      sums.output = output.data_ptr<float>() + row * tile.n_samples * n_outputs;
      add_subsets(sums);
    }
  });
  return output;
}

ChannelMix ChannelMix::prepare(const Convolution& convolution) {
  return {convolution, pad_last_axis(convolution.weight.flatten(2).permute({1, 2, 0}), 16)};
}

at::Tensor ChannelMix::operator()(const at::Tensor& shared, const Stream& stream, const Drop& drop,
                                  const Tile& tile) const {
  const Convolution& c = convolution;
  const int64_t n_channels = taps.size(0);
  const int64_t n_taps = taps.size(1);
  const int64_t n_outputs = taps.size(2);
  const Pair size = c.output_size(shared);
  const int64_t n_columns = size[0] * size[1] * n_outputs;
  const at::Tensor output = at::empty({tile.batch_size(), size[0], size[1], n_outputs});
  const at::Tensor bias =
      pad_last_axis(pad_last_axis(c.bias, n_outputs).repeat({size[0] * size[1]}), kPanel);
  const at::Tensor images =
      at::constant_pad_nd(shared, {c.padding[1], c.padding[1], c.padding[0], c.padding[0]})
          .contiguous();
  // A channel that is zero throughout adds nothing.
  const at::Tensor is_lit = images.abs().amax({2, 3}, true).ne_(0).contiguous();
  const Draw draw = describe_draw(stream, tile, is_lit, true);
  // An odd number of panels keeps the channels' parts from falling on the same lines of the cache.
  const int64_t part_stride = round_up(n_columns, 2 * kPanel) + kPanel;
  at::parallel_for(0, tile.n_rows, 1, [&](int64_t begin, int64_t end) {
    RowTerms terms(draw, drop);
    const at::Tensor parts = at::empty({n_channels, part_stride});
    parts.narrow(1, n_columns, part_stride - n_columns).zero_();
    std::vector<float> patches(size[0] * size[1] * n_taps);
    for (int64_t row = begin; row < end; ++row) {
      SubsetSums sums = terms.draw(row, is_lit.const_data_ptr<float>() + row * n_channels);
      for (const int64_t channel : sums.terms) {
        copy_patches(c,
                     images.const_data_ptr<float>() +
                         (row * n_channels + channel) * images.size(2) * images.size(3),
                     images.size(3), size, patches.data());
        multiply({size[0] * size[1], n_taps, n_outputs, patches.data(), n_taps,
                  taps.const_data_ptr<float>() + channel * n_taps * n_outputs, n_outputs,
                  parts.data_ptr<float>() + channel * part_stride, n_outputs});
      }
      sums.matrix = parts.const_data_ptr<float>();
      sums.term_stride = part_stride;
      sums.panel_stride = kPanel;
      sums.n_columns = n_columns;
      sums.bias = bias.const_data_ptr<float>();
      sums.has_relu = c.has_relu;
      sums.output = output.data_ptr<float>() + row * tile.n_samples * n_columns;
      add_subsets(sums);
    }
  });
  return output.narrow(3, 0, c.weight.size(0))
      .permute({0, 3, 1, 2})
      .contiguous(at::MemoryFormat::ChannelsLast);
}

}  // namespace dropcast
