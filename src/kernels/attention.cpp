#include "kernels/attention.h"

#include <ATen/ExpandUtils.h>
#include <ATen/Parallel.h>

#include <cmath>
#include <limits>

#include "kernels/attention_vector.h"

namespace dropcast {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

enum AttentionArgument : uint8_t {
  kQuery,
  kKey,
  kValue,
  kMask,
  kRate,
  kIsCausal,
  kScale,
  kIsGrouped
};

at::IntArrayRef batch_axes(const at::Tensor& tensor) {
  return tensor.sizes().slice(0, tensor.dim() - 2);
}

/// The arguments in one dtype and with the same batch axes.
struct Attention {
  explicit Attention(const Stack& args)
      : query(args[kQuery].toTensor()),
        key(args[kKey].toTensor()),
        value(args[kValue].toTensor()),
        is_causal(args[kIsCausal].toBool()) {
    // PyTorch's kernels accumulate in float32 too.
    const auto dtype = at::promote_types(query.scalar_type(), at::kFloat);
    scale = args[kScale].isNone() ? 1 / std::sqrt(static_cast<double>(query.size(-1)))
                                  : args[kScale].toScalar().toDouble();
    batch = batch_axes(query).vec();
    for (at::Tensor* tensor : {&key, &value}) {
      // With grouped heads, each head of the keys and values serves several heads of the queries.
      if (args[kIsGrouped].toBool() && tensor->size(-3) != query.size(-3))
        *tensor = tensor->repeat_interleave(query.size(-3) / tensor->size(-3), -3);
      batch = at::infer_size(batch, batch_axes(*tensor));
    }
    for (at::Tensor* tensor : {&query, &key, &value})
      *tensor = tensor->to(dtype).expand(matrices(tensor->size(-2), tensor->size(-1)));
    TORCH_CHECK(query.size(-1) == key.size(-1) && key.size(-2) == value.size(-2),
                "attention's queries, keys and values don't fit together");
    if (args[kMask].isNone()) return;
    bias = at::atleast_2d(args[kMask].toTensor());
    TORCH_CHECK(at::is_expandable_to(bias.sizes(), matrices(query.size(-2), key.size(-2))),
                "attention's mask has the wrong shape");
    bias = bias.scalar_type() == at::kBool
               ? at::full(bias.sizes(), kMasked, query.options()).masked_fill_(bias, 0)
               : bias.to(dtype);
  }

  Shape matrices(int64_t height, int64_t width) const {
    Shape shape = batch;
    shape.insert(shape.end(), {height, width});
    return shape;
  }

  at::Tensor query, key, value;
  at::Tensor bias;  ///< What is added to the scores. It broadcasts, and may be undefined.
  bool is_causal;
  double scale = 1;
  float blind_result = 0;
  Shape batch;
};

/// A tensor's matrices, where they lie.
struct StridedMatrices {
  explicit StridedMatrices(const at::Tensor& given)
      : tensor(given.stride(-1) == 1 ? given : given.contiguous()) {
    for (int64_t axis = 0; axis < tensor.dim() - 2; ++axis) {
      Shape more;
      more.reserve(offsets.size() * tensor.size(axis));
      for (const int64_t offset : offsets) {
        for (int64_t i = 0; i < tensor.size(axis); ++i)
          more.push_back(offset + i * tensor.stride(axis));
      }
      offsets = std::move(more);
    }
  }

  VectorAttention::Matrices view() const {
    return {tensor.data_ptr<float>(), offsets.data(), tensor.stride(-2)};
  }

  at::Tensor tensor;
  Shape offsets = {0};
};

at::Tensor transpose_keys(const Attention& given) {
  const StridedMatrices keys(given.key);
  const int64_t n_keys = given.key.size(-2);
  const int64_t width = given.key.size(-1);
  const int64_t stride = round_up(n_keys, 16);
  at::Tensor result = at::empty({std::ssize(keys.offsets), width, stride});
  at::parallel_for(0, result.size(0), ceil_div(1 << 16, width * stride),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t matrix = begin; matrix < end; ++matrix)
                       transpose_scaled(keys.view().line(matrix, 0), keys.tensor.stride(-2), n_keys,
                                        width, static_cast<float>(given.scale),
                                        result.data_ptr<float>() + matrix * width * stride);
                   });
  return result;
}

at::Tensor attend_on_cpu(const Attention& given, const Stream& stream, const Drop& drop,
                         const Tile& tile) {
  const int64_t n_queries = given.query.size(-2);
  const int64_t n_keys = given.key.size(-2);
  const StridedMatrices queries(given.query);
  const at::Tensor keys = transpose_keys(given);
  const StridedMatrices values(given.value.size(-1) % 16 == 0 ? given.value
                                                              : pad_last_axis(given.value, 16));
  const int64_t value_width = values.tensor.size(-1);
  // It lies as the queries do, so that joining the heads again takes no copy.
  const StridedMatrices output(value_width == given.query.size(-1)
                                   ? at::empty_like(queries.tensor)
                                   : at::empty(given.matrices(n_queries, value_width)));
  VectorAttention work{
      describe_draw(stream, tile, at::empty(given.matrices(n_queries, n_keys), at::kMeta), false),
      drop,
      n_queries,
      n_keys,
      given.query.size(-1),
      value_width,
      given.is_causal,
      queries.view(),
      keys.const_data_ptr<float>(),
      values.view(),
      output.view()};
  work.blind_result = given.blind_result;
  at::Tensor bias;
  at::Tensor offsets;
  if (given.bias.defined()) {
    bias = at::broadcast_tensors({given.bias, at::empty({n_keys})})[0].contiguous();
    offsets = at::arange(0, bias.numel(), bias.size(-2) * n_keys)
                  .view(batch_axes(bias))
                  .expand(given.batch)
                  .contiguous();
    work.bias = bias.const_data_ptr<float>();
    work.bias_offsets = offsets.const_data_ptr<int64_t>();
    work.bias_stride = bias.size(-2) > 1 ? n_keys : 0;
  }
  at::parallel_for(0, work.n_items(), 1,
                   [&](int64_t begin, int64_t end) { attend_vector(work, {begin, end}); });
  return output.tensor.narrow(-1, 0, given.value.size(-1));
}

/// Their weights should fit a CPU's cache, or keep a GPU busy. Fewer would slow the products.
int64_t queries_at_once(const Attention& given) {
  constexpr int64_t kLeastQueries = 64;
  const int64_t most_bytes = given.query.is_cpu() ? 4 << 20 : 256 << 20;
  const int64_t n_bytes =
      c10::multiply_integers(given.batch) * given.key.size(-2) * given.query.element_size();
  return whole_units(most_bytes / std::max<int64_t>(n_bytes, 1), kLeastQueries);
}

at::Tensor score(const Attention& given, Range queries, int64_t n_keys) {
  at::Tensor scores = at::matmul(given.query.narrow(-2, queries.begin, queries.size()),
                                 given.key.narrow(-2, 0, n_keys).transpose(-1, -2));
  if (given.is_causal)
    scores.add_(
        at::full({queries.size(), n_keys}, kMasked, scores.options()).triu_(queries.begin + 1));
  if (!given.bias.defined()) return scores;
  const at::Tensor bias = given.bias.slice(-1, 0, n_keys);
  return scores.add_(bias.size(-2) > 1 ? bias.narrow(-2, queries.begin, queries.size()) : bias);
}

at::Tensor weigh(const at::Tensor& scores, bool zeroes_blind, const Stream& stream,
                 const Drop& drop, const Tile& tile) {
  const bool draws = tile.row_ids.defined();
  at::Tensor weights = at::softmax(scores, -1);
  // A query that may look at no key gets zeros.
  if (zeroes_blind) weights.masked_fill_(scores.amax(-1, true).isneginf(), 0);
  return draws ? apply_dropout(std::move(weights), stream, drop, tile) : weights;
}

at::Tensor attend_in_pieces(Attention given, int64_t length, Stream stream, const Drop& drop,
                            const Tile& tile) {
  given.query = given.query * given.scale;
  for (at::Tensor* tensor : {&given.key, &given.value}) *tensor = tensor->contiguous();
  const Range all{0, given.query.size(-2)};
  Tensors parts;
  for (int64_t piece = 0; piece == 0 || piece * length < all.end; ++piece) {
    const Range queries = all.piece(piece, length);
    const int64_t n_keys = std::min(given.is_causal ? queries.end : INT64_MAX, given.key.size(-2));
    stream.first_id = queries.begin * axis_step(1);
    parts.push_back(
        at::matmul(weigh(score(given, queries, n_keys),
                         given.bias.defined() && given.blind_result == 0, stream, drop, tile),
                   given.value.narrow(-2, 0, n_keys)));
  }
  return parts.size() == 1 ? parts[0] : at::cat(parts, -2);
}

}  // namespace

at::Tensor attend(const Stack& args, const Stream& stream, const Drop& drop, const Tile& tile,
                  float blind_result) {
  Attention given(args);
  given.blind_result = blind_result;
  const at::Tensor& query = given.query;
  const int64_t row_axis = stream.layout ? stream.layout->axis - query.dim() : -3;
  TORCH_CHECK(row_axis != -1, "attention's values have the rows on their last axis");
  const bool rows_are_queries = row_axis == -2;
  const bool is_vector = query.is_cpu() && query.scalar_type() == at::kFloat &&
                         tile.row_ids.defined() && !tile.is_reference && !rows_are_queries &&
                         query.numel() > 0 && given.value.numel() > 0;
  const at::Tensor output =
      is_vector
          ? attend_on_cpu(given, stream, drop, tile)
          : attend_in_pieces(given, rows_are_queries ? query.size(-2) : queries_at_once(given),
                             stream, drop, tile);
  return output.to(args[kValue].toTensor().scalar_type());
}

}  // namespace dropcast
