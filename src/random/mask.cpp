#include "random/mask.h"

#include <ATen/OpMathType.h>
#include <ATen/Parallel.h>

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "random/bits_kernel.h"
#include "random/draw_kernel.h"
#include "random/drop_vector.h"

namespace dropcast {
namespace {

constexpr int64_t kDrawsPerThread = 1 << 16;

template <typename Work>
void for_each_host_item(const Draw& draw, const Work& work) {
  at::parallel_for(0, draw.n_items(), kDrawsPerThread / kBlockSamples,
                   [&](int64_t begin, int64_t end) {
                     for (int64_t item = begin; item < end; ++item) work(item);
                   });
}

template <typename Work>
void for_host_pieces(const Draw& draw, const at::Tensor& output, const Work& work) {
  const int64_t n_pieces = n_drop_pieces(draw);
  at::parallel_for(0, n_pieces, ceil_div(kDrawsPerThread * n_pieces, output.numel()),
                   [&](int64_t begin, int64_t end) { work(Range{begin, end}); });
}

void drop_cpu(const Draw& draw, const Drop& drop, const at::Tensor& input,
              const at::Tensor& output) {
  if (input.scalar_type() == at::kFloat) {
    for_host_pieces(draw, output, [&](Range pieces) {
      drop_vector(draw, drop, pieces, input.const_data_ptr<float>(), output.data_ptr<float>());
    });
    return;
  }
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, input.scalar_type(), "dropout", [&] {
    const auto* from = input.const_data_ptr<scalar_t>();
    auto* to = output.data_ptr<scalar_t>();
    for_each_host_item(draw, [&](int64_t item) {
      drop_item<at::opmath_type<scalar_t>>(draw, drop, item, from, to);
    });
  });
}

at::Tensor new_output(const at::Tensor& value, const Stream& stream, int64_t n_copies) {
  Shape shape = value.sizes().vec();
  if (stream.layout) shape[stream.layout->axis] *= n_copies;
  return at::empty_permuted(shape, memory_order(value), value.options());
}

}  // namespace

Drop plain_drop(double rate) {
  return {static_cast<uint32_t>(std::lround(rate * kAllBits)), rate < 1 ? 1 / (1 - rate) : 0};
}

// Klambauer et al., 2017: dropped units take SELU's lower limit, and an affine map restores the
// mean and the variance.
Drop alpha_drop(double rate) {
  constexpr double kLimit = 1.7580993408473766;
  Drop drop = plain_drop(rate);
  if (rate >= 1) return drop;
  drop.scale = 1 / std::sqrt((kLimit * kLimit * rate + 1) * (1 - rate));
  drop.kept = kLimit * drop.scale * rate;
  drop.dropped = drop.kept - kLimit * drop.scale;
  return drop;
}

Shape memory_order(const at::Tensor& value) {
  Shape order(value.dim());
  std::iota(order.begin(), order.end(), 0);
  if (!value.is_contiguous()) {
    std::stable_sort(order.begin() + 1, order.end(),
                     [&](int64_t a, int64_t b) { return value.stride(a) > value.stride(b); });
  }
  return order;
}

at::Tensor in_draw_order(const at::Tensor& value, const Stream& stream) {
  if (value.is_contiguous()) return value;
  const bool has_rows_outermost =
      stream.layout == Layout{} && value.permute(memory_order(value)).is_contiguous();
  return has_rows_outermost ? value : value.contiguous();
}

Draw describe_draw(const Stream& stream, const Tile& tile, const at::Tensor& value,
                   bool is_shared) {
  return describe_draw(stream, tile, value.sizes(), memory_order(value), is_shared);
}

Draw describe_draw(const Stream& stream, const Tile& tile, at::IntArrayRef shape,
                   at::IntArrayRef order, bool is_shared) {
  const int64_t rank = std::ssize(shape);
  TORCH_CHECK(rank <= kMostAxes, "a site's value has more than ", kMostAxes, " axes");
  Draw draw;
  draw.key = site_key(tile.seed, stream.site);
  draw.first_sample = tile.first_sample;
  draw.n_samples = tile.n_samples;
  if (tile.counter.defined()) draw.counter = tile.counter.const_data_ptr<int64_t>();
  draw.ids.first = stream.first_id;
  Shape row_shape = shape.vec();
  if (stream.layout) {
    const auto [axis, before] = *stream.layout;
    const int64_t n_held = is_shared ? tile.n_rows : tile.batch_size();
    TORCH_CHECK(shape[axis] % (n_held * before) == 0, "a site's value has lost its rows");
    row_shape[axis] /= n_held;
    draw.n_rows = tile.n_rows;
    draw.n_outer = c10::multiply_integers(shape.slice(0, axis)) * before;
    if (!stream.is_same_for_all_rows) draw.row_ids = tile.row_ids.const_data_ptr<int64_t>();
  } else {
    TORCH_CHECK(tile.n_samples == 1, "a site without rows takes one sample at a time");
  }
  draw.n_inner = c10::multiply_integers(row_shape) / draw.n_outer;
  for (const int64_t axis : order) {
    if (row_shape[axis] == 1) continue;
    draw.ids.sizes[draw.ids.n_axes] = row_shape[axis];
    draw.ids.steps[draw.ids.n_axes++] = axis_step(rank - 1 - axis);
  }
  if (draw.ids.n_axes == 0) draw.ids.sizes[draw.ids.n_axes++] = 1;
  return draw;
}

at::Tensor apply_dropout(at::Tensor value, const Stream& stream, const Drop& drop,
                         const Tile& tile) {
  value = in_draw_order(value, stream);
  const int64_t n_copies = drop.input_is_shared ? tile.n_samples : 1;
  at::Tensor output =
      n_copies == 1 && is_only_reference(value) ? value : new_output(value, stream, n_copies);
  if (output.numel() == 0) return output;
  const Draw draw = describe_draw(stream, tile, value, drop.input_is_shared);
  if (value.is_cpu()) {
    drop_cpu(draw, drop, value, output);
  } else {
    drop_on_gpu(draw, drop, value.scalar_type(), value.const_data_ptr(), output.data_ptr());
  }
  return output;
}

at::Tensor draw_mask_bits(const Draw& draw, const Drop& drop, int64_t n_columns,
                          int64_t n_line_bytes, at::Device device) {
  const int64_t n_words = ceil_div(draw.n_inner / n_columns * n_line_bytes, 4);
  const int64_t n_items = draw.n_outer * draw.n_rows * draw.n_samples;
  TORCH_CHECK_WITH(OutOfMemoryError,
                   draw.n_outer * draw.n_rows * draw.n_blocks() * n_words <= kMostIndex,
                   "a tile has too many masks");
  at::Tensor bits = at::empty({n_items, 4 * n_words}, at::device(device).dtype(at::kByte));
  mask_bits_on_gpu(draw, drop, {n_columns, n_line_bytes, n_words}, bits.data_ptr());
  return bits;
}

at::Tensor draw_uniform(const at::Tensor& like, const Stream& stream, const Tile& tile,
                        bool is_normal) {
  at::Tensor output = at::empty(like.sizes(), like.options().dtype(at::kFloat));
  if (output.numel() == 0) return output;
  const Draw draw = describe_draw(stream, tile, output, false);
  auto* numbers = output.data_ptr<float>();
  if (output.is_cpu()) {
    for_host_pieces(draw, output,
                    [&](Range pieces) { uniform_vector(draw, pieces, is_normal, numbers); });
  } else {
    uniform_on_gpu(draw, numbers);
    if (is_normal) output.mul_(2).sub_(1).erfinv_().mul_(std::numbers::sqrt2);
  }
  return output;
}

}  // namespace dropcast
