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
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/vector_math.inc"

constexpr int64_t kLanes = hn::MaxLanes(Floats());

/// Adds the bias to the first `n` scores, and hides the others of their last vector. Returns the
/// largest, or 0 if all are hidden.
HWY_INLINE float finish_scores(float* line, int64_t n, const float* bias) {
  const X lowest = VectorMath::of(-INFINITY);
  X tops = lowest;
  for (int64_t i = 0; i < n; i += kLanes) {
    X x = hn::LoadU(kFloats, line + i);
    if (bias != nullptr)
      x += i + kLanes <= n ? hn::LoadU(kFloats, bias + i) : hn::LoadN(kFloats, bias + i, n - i);
    if (i + kLanes > n) x = hn::IfThenElse(hn::FirstN(kFloats, n - i), x, lowest);
    hn::StoreU(x, kFloats, line + i);
    tops = hn::Max(tops, x);
  }
  const float top = hn::ReduceMax(kFloats, tops);
  return top == -INFINITY ? 0 : top;
}

/// Turns those scores into masked weights that lack their normaliser, which it returns, and the
/// others into zeros.
HWY_INLINE float weigh_line(float* line, int64_t n, int64_t n_padded, float top,
                            const uint32_t* bits, uint32_t bit) {
  const hn::RebindToUnsigned<Floats> words;
  // What is smaller adds nothing, and subnormal numbers would slow the next product.
  const X least = VectorMath::of(-60);
  X sums = hn::Zero(kFloats);
  int64_t i = 0;
  for (; i < n; i += kLanes) {
    const X x = hn::LoadU(kFloats, line + i) - VectorMath::of(top);
    const X weight = hn::IfThenZeroElse(hn::Le(x, least), VectorMath::exp(x));
    sums += weight;
    const auto keeps =
        hn::RebindMask(kFloats, hn::TestBit(hn::LoadU(words, bits + i), hn::Set(words, bit)));
    hn::StoreU(hn::IfThenElseZero(keeps, weight), kFloats, line + i);
  }
  std::fill(line + i, line + n_padded, 0.0F);
  return hn::ReduceSum(kFloats, sums);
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
  // In two passes, the processor overlaps the lines.
  std::array<float, VectorAttention::kQueries> tops{};
  for (int64_t i = 0; i < queries.size(); ++i) {
    const int64_t query = queries.begin + i;
    tops[i] = finish_scores(
        &lines.weights[i * lines.stride], n_seen_keys(a, query),
        a.bias == nullptr ? nullptr : a.bias + a.bias_offsets[matrix] + query * a.bias_stride);
  }
  std::array<float, VectorAttention::kQueries> sums{};
  for (int64_t i = 0; i < queries.size(); ++i) {
    sums[i] = weigh_line(&lines.weights[i * lines.stride], n_seen_keys(a, queries.begin + i),
                         round_up(n_keys, 16), tops[i], &lines.bits[i * lines.stride], bit);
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

/// Each round moves one bit of a number's row to its column, and one of its column to its row.
HWY_INLINE void turn([[maybe_unused]] std::array<X, kLanes>& square) {
#if HWY_TARGET != HWY_SCALAR
  HWY_UNROLL(4)
  for (int64_t n_left = kLanes; n_left > 1; n_left /= 2) {
    const std::array<X, kLanes> last = square;
    HWY_UNROLL(8)
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      square[2 * i] = hn::InterleaveWholeLower(kFloats, last[i], last[i + kLanes / 2]);
      square[2 * i + 1] = hn::InterleaveWholeUpper(kFloats, last[i], last[i + kLanes / 2]);
    }
  }
#endif
}

void transpose_lines(const float* lines, int64_t stride, int64_t n_lines, int64_t width,
                     float scale, float* output) {
  const int64_t n_padded = round_up(n_lines, 16);
  for (int64_t first = 0; first < width; first += kLanes) {
    for (int64_t line = 0; line < n_padded; line += kLanes) {
      std::array<X, kLanes> square;  // NOLINT(*-member-init)
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        square[i] = line + i < n_lines
                        ? hn::LoadN(kFloats, lines + (line + i) * stride + first, width - first)
                        : hn::Zero(kFloats);
      }
      turn(square);
      HWY_UNROLL(16)
      for (int64_t i = 0; i < kLanes; ++i) {
        if (first + i < width)
          hn::StoreU(square[i] * VectorMath::of(scale), kFloats,
                     output + (first + i) * n_padded + line);
      }
    }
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

}  // namespace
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
