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
/// For a value of that shape, whose axes lie in memory in that order.
Draw describe_draw(const Stream& stream, const Tile& tile, at::IntArrayRef shape,
                   at::IntArrayRef order, bool is_shared);

/// The first axis, then the others from the outermost in memory to the innermost.
Shape memory_order(const at::Tensor& value);

/// `value` itself if the kernels can walk its memory, or else a contiguous copy.
at::Tensor in_draw_order(const at::Tensor& value, const Stream& stream);

/// Draws the masks and applies them, in one pass. It writes into `value` if that is the only
/// reference to its memory.
at::Tensor apply_dropout(at::Tensor value, const Stream& stream, const Drop& drop,
                         const Tile& tile);

/// On a GPU: the masks as uint8 [items, bytes], where an item is one of the draw's [n_outer,
/// n_rows, n_samples]. Each line of `n_columns` neighbours on the innermost axis has
/// `n_line_bytes`, whose lowest bit comes first, and is set if the element is kept. A row has at
/// most `kMostIndex`.
at::Tensor draw_mask_bits(const Draw& draw, const Drop& drop, int64_t n_columns,
                          int64_t n_line_bytes, at::Device device);

/// Float32 numbers in (0, 1), in the shape of `like`, or with `is_normal` their normal quantiles.
at::Tensor draw_uniform(const at::Tensor& like, const Stream& stream, const Tile& tile,
                        bool is_normal = false);

}  // namespace dropcast
