#pragma once

// Layers that follow dropout on a shared value. All samples of a row then add up subsets of the
// same terms, which is far cheaper than running the layer for each. They take CPU float32.

#include "kernels/convolution.h"
#include "random/mask.h"

namespace dropcast {

/// `linear(dropout(x).flatten(1))`. It skips the elements of x that are zero, and their masks.
struct MaskedLinear {
  at::Tensor panels;
  at::Tensor bias;  ///< Padded to whole panels.
  int64_t n_outputs = 0;
  bool has_relu = false;

  static MaskedLinear prepare(const at::Tensor& weight, const at::Tensor& bias, bool has_relu);
  /// From [rows, ...] to [batch, outputs].
  at::Tensor operator()(const at::Tensor& shared, const Stream& stream, const Drop& drop,
                        const Tile& tile) const;
};

/// `conv2d(dropout2d(x))`, from each input channel's part of the result, computed once for a row.
struct ChannelMix {
  Convolution convolution;
  at::Tensor taps;  ///< [channels, taps, outputs padded]

  static ChannelMix prepare(const Convolution& convolution);
  /// From [rows, channels, h, w] to [batch, outputs, h', w'], channels-last.
  at::Tensor operator()(const at::Tensor& shared, const Stream& stream, const Drop& drop,
                        const Tile& tile) const;
};

}  // namespace dropcast
