#pragma once

#include "random/mask.h"

namespace dropcast {

/// `scaled_dot_product_attention` on `args`, with `drop` on its weights. `stream` has the layout
/// of the result. It takes a few queries at a time, so its memory is linear in the length.
/// A query that may look at no key gets `blind_result`, which is 0 or NaN.
at::Tensor attend(const Stack& args, const Stream& stream, const Drop& drop, const Tile& tile,
                  float blind_result = 0);

}  // namespace dropcast
