#include "kernels/fused_attention.h"

#include <numeric>

#include "kernels/chain.h"

namespace dropcast {
namespace {

/// Queries are taken in pieces whose masks have at most this size.
constexpr int64_t kMostBitBytes = 256 << 20;

bool has_aligned_vectors(const at::Tensor& lines) {
  const auto is_aligned = [&](int64_t stride) { return stride * lines.element_size() % 16 == 0; };
  return lines.stride(-1) == 1 && lines.size(-1) % kVector == 0 &&
         reinterpret_cast<uintptr_t>(lines.const_data_ptr()) % 16 == 0 &&
         std::all_of(lines.strides().begin(), lines.strides().end() - 1, is_aligned);
}

at::Tensor in_aligned_vectors(const at::Tensor& lines) {
  if (has_aligned_vectors(lines)) return lines;
  Shape shape = lines.sizes().vec();
  shape.back() = round_up(shape.back(), kVector);
  at::Tensor padded = at::zeros(shape, lines.options());
  padded.narrow(-1, 0, lines.size(-1)).copy_(lines);
  return padded;
}

/// With one place on each axis that is broadcast, but a column for each key, side by side.
at::Tensor by_key(at::Tensor mask, int64_t n_keys) {
  mask = at::atleast_2d(mask);
  for (int64_t axis = 0; axis < mask.dim(); ++axis) {
    if (mask.stride(axis) == 0) mask = mask.narrow(axis, 0, 1);
  }
  Shape shape = mask.sizes().vec();
  shape.back() = n_keys;
  return mask.expand(shape).contiguous();
}

at::Tensor pack_flags(const at::Tensor& flags, bool inverts) {
  Shape shape = flags.sizes().vec();
  shape.back() = ceil_div(flags.size(-1), kAttentionTile);
  at::Tensor bits = at::empty(shape, flags.options().dtype(at::kLong));
  pack_flags_on_gpu(flags.const_data_ptr<bool>(), flags.numel() / flags.size(-1), flags.size(-1),
                    inverts, 8 * shape.back(), bits.data_ptr());
  return bits;
}

/// One call, which sees the batch axes as [items, heads].
class AttentionRun {
 public:
  AttentionRun(FusedAttention given, const Tile& tile)
      : given_(std::move(given)),
        tile_(tile),
        batch_(given_.query.sizes().begin(), given_.query.sizes().end() - 2),
        n_queries_(given_.query.size(-2)),
        n_keys_(given_.key.size(-2)) {
    const auto [axis, before] = *given_.stream.layout;
    work_.n_items =
        c10::multiply_integers(batch_.begin(), batch_.begin() + axis) * before * tile.batch_size();
    work_.n_heads = static_cast<int>(c10::multiply_integers(batch_) / work_.n_items);
    work_.format = format_of(given_.query.scalar_type());
    work_.n_keys = static_cast<int>(n_keys_);
    work_.key_width = static_cast<int>(round_up(given_.key.size(-1), kVector));
    work_.value_width = static_cast<int>(round_up(given_.value.size(-1), kVector));
    work_.scale = given_.scale;
    work_.hidden_score = given_.hidden_score;
    work_.blind_result = given_.blind_result;
    if (tile.overflow.defined()) work_.overflow = tile.overflow.data_ptr<int32_t>();
  }

  at::Tensor run() {
    const at::Tensor output =
        at::empty({work_.n_items, n_queries_, work_.n_heads, work_.value_width},
                  given_.query.options())
            .transpose(1, 2);
    work_.output = describe(output);
    work_.queries = arrange(in_aligned_vectors(given_.query), n_queries_);
    work_.keys = arrange(in_aligned_vectors(given_.key), n_keys_);
    work_.values = arrange(in_aligned_vectors(given_.value), n_keys_);
    if (given_.bias.defined()) {
      work_.bias =
          arrange(by_key(given_.bias, n_keys_).to(at::kFloat), n_queries_, given_.is_bias_shared);
    }
    if (given_.flags.defined()) {
      work_.visible = arrange(pack_flags(by_key(given_.flags, n_keys_), given_.flags_hide),
                              n_queries_, given_.are_flags_shared);
    }
    const int64_t n_query_bytes = work_.n_items * work_.n_heads * n_line_bytes();
    const int64_t length = whole_units(kMostBitBytes / n_query_bytes, kAttentionTile);
    for (int64_t piece = 0; piece * length < n_queries_; ++piece)
      attend_to(Range{0, n_queries_}.piece(piece, length), work_);
    return output.narrow(3, 0, given_.value.size(-1))
        .reshape(matrices(n_queries_, given_.value.size(-1)));
  }

 private:
  Shape matrices(int64_t n_lines, int64_t n_columns) const {
    Shape shape = batch_;
    shape.insert(shape.end(), {n_lines, n_columns});
    return shape;
  }
  int64_t n_line_bytes() const { return round_up(n_keys_, kAttentionTile) / 8; }

  static HeadLines describe(const at::Tensor& lines) {
    return {lines.data_ptr(), lines.stride(0), lines.stride(1), lines.stride(2)};
  }

  HeadLines arrange(const at::Tensor& operand, int64_t n_lines, bool is_shared = false) {
    Shape shape = matrices(n_lines, operand.size(-1));
    const int64_t n_sharing_item = is_shared ? tile_.n_samples : 1;
    shape[0] /= n_sharing_item;
    const bool is_grouped = operand.dim() > 2 && operand.size(-3) > 1;
    const int64_t n_sharing_head = is_grouped ? shape.end()[-3] / operand.size(-3) : 1;
    shape.end()[-3] /= n_sharing_head;
    HeadLines lines = describe(held_.emplace_back(operand.expand(shape).reshape(
        {work_.n_items / n_sharing_item, -1, n_lines, operand.size(-1)})));
    lines.n_sharing_item = static_cast<int>(n_sharing_item);
    lines.n_sharing_head = static_cast<int>(n_sharing_head);
    return lines;
  }

  void attend_to(Range queries, AttentionWork work) const {
    const auto skip = [&](HeadLines& lines, int64_t n_item_bytes) {
      if (lines.data == nullptr) return;
      lines.data =
          static_cast<char*>(lines.data) + queries.begin * lines.line_stride * n_item_bytes;
    };
    skip(work.queries, given_.query.element_size());
    skip(work.output, given_.query.element_size());
    skip(work.bias, sizeof(float));
    skip(work.visible, sizeof(uint64_t));
    work.n_queries = static_cast<int>(queries.size());
    work.last_key = static_cast<int>(given_.is_causal ? queries.begin : n_keys_);
    at::Tensor bits;
    if (given_.drop && tile_.row_ids.defined() && !tile_.is_plain) {
      Stream stream = given_.stream;
      stream.first_id = queries.begin * axis_step(1);
      const Shape shape = matrices(queries.size(), n_keys_);
      Shape order(shape.size());
      std::iota(order.begin(), order.end(), 0);
      bits = draw_mask_bits(describe_draw(stream, tile_, shape, order, false), *given_.drop,
                            n_keys_, n_line_bytes(), tile_.device);
      work.keeps =
          describe(bits.view(at::kLong).view({work.n_items, work.n_heads, work.n_queries, -1}));
      work.keep_scale = static_cast<float>(given_.drop->scale);
    }
    attention_on_gpu(work);
  }

  FusedAttention given_;
  const Tile& tile_;
  Shape batch_;
  int64_t n_queries_, n_keys_;
  AttentionWork work_;
  Tensors held_;  ///< The operands that `work_` points into.
};

}  // namespace

at::Tensor attend_fused(FusedAttention attention, const Tile& tile) {
  return AttentionRun(std::move(attention), tile).run();
}

}  // namespace dropcast
