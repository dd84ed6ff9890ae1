#include "kernels/attention_vector.h"

#include <array>
#include <cmath>
#include <vector>

#include "kernels/gemm_vector.h"
#include "random/drop_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/attention_vector.cpp"
// clang-format off
#include <hwy/foreach_target.h>
#include <hwy/highway.h>
#include <hwy/contrib/math/math-inl.h>
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {
namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
constexpr int64_t kLanes = hn::MaxLanes(Floats());

/// Turns the first `n` scores into masked weights that lack their normaliser, which it returns, and
/// the others into zeros.
HWY_INLINE float weigh_line(float* line, int64_t n, int64_t n_padded, const float* bias,
                            const uint32_t* bits, uint32_t bit) {
  const Floats floats;
  const hn::RebindToUnsigned<Floats> words;
  const auto lowest = hn::Set(floats, -INFINITY);
  auto tops = lowest;
  for (int64_t i = 0; i < n; i += kLanes) {
    auto x = hn::LoadU(floats, line + i);
    if (bias != nullptr)
      x = hn::Add(
          x, i + kLanes <= n ? hn::LoadU(floats, bias + i) : hn::LoadN(floats, bias + i, n - i));
    if (i + kLanes > n) x = hn::IfThenElse(hn::FirstN(floats, n - i), x, lowest);
    hn::StoreU(x, floats, line + i);
    tops = hn::Max(tops, x);
  }
  const float top = hn::ReduceMax(floats, tops);
  const auto shift = hn::Set(floats, top == -INFINITY ? 0 : top);
  auto sums = hn::Zero(floats);
  auto has_nan = hn::MaskFalse(floats);
  for (int64_t i = 0; i < n; i += kLanes) {
    const auto x = hn::Sub(hn::LoadU(floats, line + i), shift);
    has_nan = hn::Or(has_nan, hn::IsNaN(x));
    // What is smaller adds nothing, and subnormal numbers would slow the next product.
    const auto least = hn::Set(floats, -60);
    const auto weight = hn::IfThenElseZero(hn::Gt(x, least), hn::Exp(floats, hn::Max(x, least)));
    sums = hn::Add(sums, weight);
    const auto keeps =
        hn::RebindMask(floats, hn::TestBit(hn::LoadU(words, bits + i), hn::Set(words, bit)));
    hn::StoreU(hn::IfThenElseZero(keeps, weight), floats, line + i);
  }
  std::fill(line + round_up(n, kLanes), line + n_padded, 0.0F);
  return hn::AllFalse(floats, has_nan) ? hn::ReduceSum(floats, sums) : NAN;
}

/// The scratch memory of one thread, with a line for each query of an item.
struct AttentionLines {
  explicit AttentionLines(int64_t n_keys)
      : stride(round_up(n_keys, 32) + 16),
        ids(stride + kVectorSlack),
        bits(VectorAttention::kQueries * stride + kVectorSlack),
        weights(VectorAttention::kQueries * stride) {}

  int64_t stride;  ///< An odd number of cache lines.
  std::vector<uint64_t> ids;
  std::vector<uint32_t> bits;
  std::vector<float> weights;
};

HWY_INLINE int64_t n_seen_keys(const VectorAttention& a, int64_t query) {
  return a.is_causal ? HWY_MIN(query + 1, a.n_keys) : a.n_keys;
}

void attend_one_sample(const VectorAttention& a, int64_t matrix, Range queries, uint32_t bit,
                       AttentionLines& lines) {
  const int64_t n_keys = n_seen_keys(a, queries.end - 1);
  const int64_t key_stride = round_up(a.n_keys, 16);
  multiply({queries.size(), a.width, round_up(n_keys, 16), a.queries.line(matrix, queries.begin),
            a.queries.line_stride, a.keys + matrix * a.width * key_stride, key_stride,
            lines.weights.data(), lines.stride});
  std::array<float, VectorAttention::kQueries> sums{};
  for (int64_t i = 0; i < queries.size(); ++i) {
    const int64_t query = queries.begin + i;
    sums[i] = weigh_line(
        &lines.weights[i * lines.stride], n_seen_keys(a, query), round_up(n_keys, 16),
        a.bias == nullptr ? nullptr : a.bias + a.bias_offsets[matrix] + query * a.bias_stride,
        &lines.bits[i * lines.stride], bit);
  }
  multiply({queries.size(), n_keys, a.value_width, lines.weights.data(), lines.stride,
            a.values.line(matrix, 0), a.values.line_stride, a.output.line(matrix, queries.begin),
            a.output.line_stride});
  for (int64_t i = 0; i < queries.size(); ++i) {
    const float factor = sums[i] == 0 ? a.blind_result : static_cast<float>(a.drop.scale) / sums[i];
    float* output = a.output.line(matrix, queries.begin + i);
    for (int64_t column = 0; column < a.value_width; column += kLanes)
      hn::StoreU(hn::Mul(hn::LoadU(Floats(), output + column), hn::Set(Floats(), factor)), Floats(),
                 output + column);
  }
}

void transpose_lines(const float* lines, int64_t stride, int64_t n_lines, int64_t width,
                     float scale, float* output) {
  const int64_t n_padded = round_up(n_lines, 16);
  // Squares of 4 x 4, which every instruction set can turn in its registers.
  const hn::CappedTag<float, 4> four;
  const auto factor = hn::Set(four, scale);
  int64_t first = 0;
  for (; hn::MaxLanes(four) == 4 && first + 4 <= width; first += 4) {
    for (int64_t line = 0; line < n_padded; line += 4) {
      const auto load = [&](int64_t i) HWY_ATTR {
        return line + i < n_lines
                   ? hn::Mul(hn::LoadU(four, lines + (line + i) * stride + first), factor)
                   : hn::Zero(four);
      };
      std::array<float, 16> square;  // NOLINT(*-member-init)
      hn::StoreInterleaved4(load(0), load(1), load(2), load(3), four, square.data());
      for (int64_t i = 0; i < 4; ++i)
        hn::StoreU(hn::LoadU(four, &square[4 * i]), four, output + (first + i) * n_padded + line);
    }
  }
  for (; first < width; ++first) {
    for (int64_t line = 0; line < n_padded; ++line)
      output[first * n_padded + line] = line < n_lines ? lines[line * stride + first] * scale : 0;
  }
}

void attend_items(const VectorAttention& a, Range items) {
  const Draw& draw = a.draw;
  const int64_t n_pieces = ceil_div(a.n_queries, VectorAttention::kQueries);
  const int64_t n_matrices = a.n_inner_matrices();
  AttentionLines lines(a.n_keys);
  for (int64_t item = items.begin; item < items.end; ++item) {
    const Range queries = Range{0, a.n_queries}.piece(item % n_pieces, VectorAttention::kQueries);
    const int64_t inner = item / n_pieces % n_matrices;
    const int64_t line = item / n_pieces / n_matrices;
    const int64_t first_query = (line / draw.n_rows * n_matrices + inner) * a.n_queries;
    for (Range word = next_word(draw, draw.first_sample); !word.empty();
         word = next_word(draw, word.end)) {
      for (int64_t query = queries.begin; query < queries.end; ++query) {
        const int64_t n_keys = n_seen_keys(a, query);
        fill_ids(draw.ids, (first_query + query) * a.n_keys, n_keys, lines.ids.data());
        draw_bits(draw.key, a.drop, draw.row_id(line % draw.n_rows), word, lines.ids.data(), n_keys,
                  &lines.bits[(query - queries.begin) * lines.stride]);
      }
      for (int64_t i = 0; i < word.size(); ++i) {
        const int64_t sample = word.begin - draw.first_sample + i;
        attend_one_sample(a, (line * draw.n_samples + sample) * n_matrices + inner, queries,
                          1U << i, lines);
      }
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(attend_items);
HWY_EXPORT(transpose_lines);

void transpose_scaled(const float* lines, int64_t stride, int64_t n_lines, int64_t width,
                      float scale, float* output) {
  HWY_DYNAMIC_DISPATCH(transpose_lines)(lines, stride, n_lines, width, scale, output);
}

void attend_vector(const VectorAttention& attention, Range items) {
  HWY_DYNAMIC_DISPATCH(attend_items)(attention, items);
}

}  // namespace dropcast
#endif
