#pragma once

#include <optional>

#include "model/op.h"
#include "model/site.h"
#include "random/draw.h"

namespace dropcast {

Drop plain_drop(double rate);
Drop alpha_drop(double rate);

/// The draws for `value`, which `in_draw_order` gave. If it `is_shared`, it has no samples yet.
Draw describe_draw(const Stream& stream, const Tile& tile, const at::Tensor& value, bool is_shared);

/// `value` itself if the kernels can walk its memory, or else a contiguous copy.
at::Tensor in_draw_order(const at::Tensor& value, const Stream& stream);

/// Draws the masks and applies them, in one pass. It writes into `value` if that is the only
/// reference to its memory.
at::Tensor apply_dropout(at::Tensor value, const Stream& stream, const Drop& drop,
                         const Tile& tile);

/// On a GPU, for float32 or float64: `apply_dropout` on the softmax over the last axis, which must
/// not have the rows. The flag is `Softmax`'s.
at::Tensor apply_softmax_dropout(at::Tensor scores, bool zeroes_blind_lines, const Stream& stream,
                                 const Drop& drop, const Tile& tile);

/// Float32 numbers in (0, 1), in the shape of `like`.
at::Tensor draw_uniform(const at::Tensor& like, const Stream& stream, const Tile& tile);

}  // namespace dropcast
