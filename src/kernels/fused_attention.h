#pragma once

#include "kernels/attention_kernel.h"
#include "random/mask.h"

namespace dropcast {

/// Attention as one GPU kernel, for heads of up to `kWidestHead`.
struct FusedAttention {
  /// [batch axes..., length, width], in one dtype, with the rows on a batch axis. The keys and
  /// values broadcast, or have fewer heads on the last batch axis, each of which serves several.
  at::Tensor query, key, value;
  /// These broadcast to the scores, and may be undefined. The bias is added first.
  at::Tensor bias, flags;
  bool is_bias_shared = false;  ///< It has the rows first, and no samples.
  bool are_flags_shared = false;
  bool flags_hide = false;  ///< A flag is set for the keys to hide, and not for the others.
  bool is_causal = false;
  float scale = 1;
  float hidden_score = -INFINITY;
  float blind_result = 0;  ///< For a query whose scores are all minus infinity.
  Stream stream;           ///< Of the result.
  std::optional<Drop> drop;
};

/// In memory, the result has its heads side by side, as the next layer takes them.
at::Tensor attend_fused(FusedAttention attention, const Tile& tile);

}  // namespace dropcast
