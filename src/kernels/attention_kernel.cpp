// Attention with an online softmax, on tensor cores, with its masks as bits.

#include "kernels/attention_kernel.h"

#include <cfloat>

#include "gpu/launch.h"
#include "gpu/vectors.h"
#include "support/range.h"

namespace dropcast {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

/// A block of 4 warps takes a tile of queries of one head, and each warp 16 of them. A lane has two
/// queries, 8 apart, and of each 8 keys or columns a pair. Narrower heads are padded to `kWidth`.
template <Format kFormat, int kWidth>
class AttentionBlock {
 public:
  static constexpr bool kIsSplit = kFormat == Format::kFloat;
  static constexpr int kParts = kIsSplit ? 2 : 1;  ///< High, then low.
  [[maybe_unused]] static constexpr Format kNarrow = kIsSplit ? Format::kBFloat : kFormat;
  /// The extra vector keeps the rows of a matrix in different banks.
  using Lines = uint16_t[kParts][kAttentionTile][kWidth + kVector];

  DROPCAST_DEVICE AttentionBlock(const AttentionWork& work, const Thread& thread)
      : work_(work), thread_(thread), pair_(thread.lane % 4) {
    const uint32_t n_tiles = (work.n_queries + kAttentionTile - 1) / kAttentionTile;
    first_query_ = static_cast<int>(thread.block % n_tiles) * kAttentionTile;
    head_ = thread.block / n_tiles % work.n_heads;
    item_ = thread.block / n_tiles / work.n_heads;
  }

  DROPCAST_DEVICE void run() {
    Lines& keys = static_cast<Lines*>(thread_.shared)[0];
    Lines& values = static_cast<Lines*>(thread_.shared)[1];
    fetch(keys, work_.queries, first_query_, work_.n_queries, work_.key_width);
    thread_.wait_for_block();
    DROPCAST_FOR(k, kWidth / 16) DROPCAST_FOR(part, kParts) {
      thread_.load_matrices<false>(
          query_[k][part],
          &keys[part][warp() * 16 + thread_.lane % 16][k * 16 + thread_.lane / 16 * 8]);
    }
    for (int first_key = 0; first_key < work_.n_keys; first_key += kAttentionTile) {
      const KeyBits bits[2] = {bits_of(0, first_key), bits_of(1, first_key)};
      // This also waits until no warp needs the last tile.
      if (!thread_.any_in_block((bits[0].present | bits[1].present) != 0)) continue;
      fetch(keys, work_.keys, first_key, work_.n_keys, work_.key_width);
      fetch(values, work_.values, first_key, work_.n_keys, work_.value_width);
      thread_.wait_for_block();
      float scores[8][4] = {};
      score(keys, scores);
      DROPCAST_FOR(half, 2) weigh(half, first_key, bits[half], scores);
      mix(values, scores);
    }
    DROPCAST_FOR(half, 2) finish(half);
    if ((carries_ & 0x80008000) != 0 && work_.overflow != nullptr) *work_.overflow = 1;
  }

 private:
  /// For one query and a tile of keys.
  struct KeyBits {
    uint64_t present;  ///< Those that may have any weight.
    uint64_t visible;
    uint64_t kept;
  };

  DROPCAST_DEVICE int warp() const { return static_cast<int>(thread_.index) / Warp::kSize; }
  DROPCAST_DEVICE int query_of(int half) const {
    return first_query_ + warp() * 16 + thread_.lane / 4 + 8 * half;
  }
  /// Lines past the end repeat the last one.
  DROPCAST_DEVICE int64_t offset_of(const HeadLines& operand, int line, int n_lines) const {
    return item_ / operand.n_sharing_item * operand.item_stride +
           head_ / operand.n_sharing_head * operand.head_stride +
           (line < n_lines ? line : n_lines - 1) * operand.line_stride;
  }
  /// Whether the lane's key `j` of 16 has its bit, in a word that is shifted to the lane's pair.
  static DROPCAST_DEVICE bool has(uint64_t bits, int j) {
    return (bits >> (j / 2 * 8 + j % 2) & 1) != 0;
  }
  static DROPCAST_DEVICE uint64_t lowest_bits(int n) {
    return n >= kAttentionTile ? ~uint64_t{0} : (uint64_t{1} << (n < 0 ? 0 : n)) - 1;
  }

  DROPCAST_DEVICE KeyBits bits_of(int half, int first_key) const {
    const auto word = [&](const HeadLines& bits) {
      if (bits.data == nullptr) return ~uint64_t{0};
      return static_cast<const uint64_t*>(
          bits.data)[offset_of(bits, query_of(half), work_.n_queries) + first_key / kAttentionTile];
    };
    const uint64_t inside = lowest_bits(work_.n_keys - first_key) &
                            lowest_bits(work_.last_key + query_of(half) + 1 - first_key);
    const uint64_t visible = word(work_.visible);
    return {work_.hidden_score == -INFINITY ? inside & visible : inside, visible,
            word(work_.keeps)};
  }

  DROPCAST_DEVICE void fetch(Lines& tile, const HeadLines& operand, int first_line, int n_lines,
                             int width) {
    constexpr int kLineVectors = kWidth / kVector;
    constexpr int kLinesAtOnce = 4 * Warp::kSize / kLineVectors;
    const int column = static_cast<int>(thread_.index) % kLineVectors * kVector;
    constexpr int kTurns = kAttentionTile / kLinesAtOnce;
    constexpr int kAtOnce = kIsSplit || kTurns < 4 ? 2 : 4;
    DROPCAST_FOR(turn, kTurns / kAtOnce) {
      int lines[kAtOnce];
      Stretch places[kAtOnce];
      DROPCAST_FOR(i, kAtOnce) {
        lines[i] =
            (kAtOnce * turn + i) * kLinesAtOnce + static_cast<int>(thread_.index) / kLineVectors;
        places[i] = {offset_of(operand, first_line + lines[i], n_lines) + column,
                     column < width ? kVector : 0};
      }
      if constexpr (kIsSplit) {
        Vector x[kAtOnce];
        load_vectors<kFormat>(operand.data, places, x);
        DROPCAST_FOR(i, kAtOnce)
        put_split(x[i], &tile[0][lines[i]][column], &tile[1][lines[i]][column]);
      } else {
        Quad quads[kAtOnce] = {};
        DROPCAST_FOR(i, kAtOnce) {
          if (column < width)
            quads[i] = load_quad(static_cast<uint16_t*>(operand.data) + places[i].offset);
        }
        DROPCAST_FOR(i, kAtOnce) put_watched(quads[i], &tile[0][lines[i]][column]);
      }
    }
  }

  static DROPCAST_DEVICE void put_split(const Vector& x, uint16_t* high, uint16_t* low) {
    Quad parts[2];
    DROPCAST_FOR(i, 4) split(x[2 * i], x[2 * i + 1], parts[0].words[i], parts[1].words[i]);
    store_quad(high, parts[0]);
    store_quad(low, parts[1]);
  }

  DROPCAST_DEVICE void put_watched(const Quad& quad, uint16_t* to) {
    constexpr uint32_t kExponents = kFormat == Format::kHalf ? 0x7C007C00 : 0x7F807F80;
    constexpr uint32_t kOnes = kFormat == Format::kHalf ? 0x04000400 : 0x00800080;
    DROPCAST_FOR(i, 4) carries_ |= (quad.words[i] & kExponents) + kOnes;
    store_quad(to, quad);
  }

  static DROPCAST_DEVICE void split(float x, float y, uint32_t& high, uint32_t& low) {
    high = narrow_pair<kNarrow>(x, y);
    const FloatPair rounded = widen_pair<kNarrow>(high);
    low = narrow_pair<kNarrow>(x - rounded.first, y - rounded.second);
  }

  /// Adds a product with 16 columns. Split values leave out only low x low.
  DROPCAST_DEVICE void multiply(float (&first)[4], float (&second)[4],
                                const uint32_t (&left)[kParts][4],
                                const uint32_t (&right)[kParts][4]) const {
    const auto add = [&](const uint32_t (&a)[4], const uint32_t (&b)[4]) {
      thread_.multiply<kNarrow>(first, a, b[0], b[1]);
      thread_.multiply<kNarrow>(second, a, b[2], b[3]);
    };
    if constexpr (kIsSplit) {
      add(left[1], right[0]);
      add(left[0], right[1]);
    }
    add(left[0], right[0]);
  }

  DROPCAST_DEVICE void score(const Lines& keys, float (&scores)[8][4]) const {
    const int lane = thread_.lane;
    DROPCAST_FOR(k, kWidth / 16) DROPCAST_FOR(n, 4) {
      uint32_t right[kParts][4];
      DROPCAST_FOR(part, kParts) {
        thread_.load_matrices<false>(
            right[part], &keys[part][n * 16 + lane / 16 * 8 + lane % 8][k * 16 + lane / 8 % 2 * 8]);
      }
      multiply(scores[2 * n], scores[2 * n + 1], query_[k], right);
    }
  }

  /// Turns one query's products into weights, relative to its highest score so far.
  DROPCAST_DEVICE void weigh(int half, int first_key, const KeyBits& bits, float (&scores)[8][4]) {
    constexpr float kLog2E = 1.44269504F;
    const auto at = [&](int j) -> float& { return scores[j / 2][2 * half + j % 2]; };
    const uint64_t present = bits.present >> 2 * pair_;
    DROPCAST_FOR(j, 16) at(j) *= work_.scale;
    if (work_.bias.data != nullptr) {
      const float* bias = static_cast<const float*>(work_.bias.data) +
                          offset_of(work_.bias, query_of(half), work_.n_queries) + first_key;
      DROPCAST_FOR(j, 16) at(j) += has(present, j) ? bias[j / 2 * 8 + 2 * pair_ + j % 2] : 0;
    }
    if ((bits.present & bits.visible) != ~uint64_t{0}) {
      DROPCAST_FOR(j, 16) {
        if (!has(bits.visible >> 2 * pair_, j)) at(j) = work_.hidden_score;
        if (!has(present, j)) at(j) = -INFINITY;
      }
    }
    float top = tops_[half];
    DROPCAST_FOR(j, 16) top = fmaxf(top, at(j));
    top = fmaxf(top, thread_.exchange(top, 1));
    top = fmaxf(top, thread_.exchange(top, 2));
    const float shrink = fast_exp2((tops_[half] - top) * kLog2E);
    tops_[half] = top;
    totals_[half] *= shrink;
    DROPCAST_FOR(j, kWidth / 4) sums_[j / 2][2 * half + j % 2] *= shrink;
    DROPCAST_FOR(j, 16) {
      at(j) = fast_exp2((at(j) - top) * kLog2E);
      totals_[half] += at(j);  // The denominator counts the dropped keys too.
      if (!has(bits.kept >> 2 * pair_, j)) at(j) = 0;
    }
  }

  DROPCAST_DEVICE void mix(const Lines& values, const float (&weights)[8][4]) {
    const int lane = thread_.lane;
    DROPCAST_FOR(k, 4) {
      uint32_t left[kParts][4];
      DROPCAST_FOR(i, 4) {
        const float x = weights[2 * k + i / 2][i % 2 * 2];
        const float y = weights[2 * k + i / 2][i % 2 * 2 + 1];
        if constexpr (kIsSplit) {
          split(x, y, left[0][i], left[1][i]);
        } else {
          left[0][i] = narrow_pair<kNarrow>(x, y);
        }
      }
      DROPCAST_FOR(n, kWidth / 16) {
        uint32_t right[kParts][4];
        DROPCAST_FOR(part, kParts) {
          thread_.load_matrices<true>(right[part],
                                      &values[part][k * 16 + lane % 16][n * 16 + lane / 16 * 8]);
        }
        multiply(sums_[2 * n], sums_[2 * n + 1], left, right);
      }
    }
  }

  DROPCAST_DEVICE void finish(int half) const {
    float total = totals_[half];
    total += thread_.exchange(total, 1);
    total += thread_.exchange(total, 2);
    if (query_of(half) >= work_.n_queries) return;
    const float factor = total == 0 ? work_.blind_result : work_.keep_scale / total;
    const int64_t line = offset_of(work_.output, query_of(half), work_.n_queries) + 2 * pair_;
    DROPCAST_FOR(n, kWidth / kVector) {
      if (n * kVector >= work_.value_width) continue;
      const FloatPair pair{sums_[n][2 * half] * factor, sums_[n][2 * half + 1] * factor};
      const int64_t index = (line + n * kVector) / 2;
      if constexpr (kIsSplit) {
        static_cast<FloatPair*>(work_.output.data)[index] = pair;
      } else {
        static_cast<uint32_t*>(work_.output.data)[index] =
            narrow_pair<kNarrow>(pair.first, pair.second);
      }
    }
  }

  const AttentionWork& work_;
  const Thread& thread_;
  int pair_;
  int first_query_;
  uint32_t head_, item_;
  uint32_t query_[kWidth / 16][kParts][4];
  float sums_[kWidth / kVector][4] = {};
  /// Starting from a finite number, no difference is infinity less infinity.
  float tops_[2] = {-FLT_MAX, -FLT_MAX};
  float totals_[2] = {};
  /// One more than each number's exponent. That of infinity and NaN carries into the sign's place.
  uint32_t carries_ = 0;
};

// NOLINTEND(modernize-avoid-c-arrays)

template <Format kFormat, int kWidth>
struct AttentionKernel {
  using Block = AttentionBlock<kFormat, kWidth>;
  static constexpr BlockShape kBlock{4 * Warp::kSize, true, 2 * sizeof(typename Block::Lines),
                                     kWidth == kWidestHead ? 2 : 5 - Block::kParts};
  AttentionWork work;

  DROPCAST_DEVICE void operator()([[maybe_unused]] const Thread& thread) const {
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 800
    Block(work, thread).run();
#endif
  }
};

template <Format kFormat>
void launch_attention(const AttentionWork& work) {
  const int64_t n_blocks = work.n_items * work.n_heads * ceil_div(work.n_queries, kAttentionTile);
  const int width = std::max(work.key_width, work.value_width);
  if (width <= 32) return launch_blocks("attention", n_blocks, AttentionKernel<kFormat, 32>{work});
  if (width <= 64) return launch_blocks("attention", n_blocks, AttentionKernel<kFormat, 64>{work});
  launch_blocks("attention", n_blocks, AttentionKernel<kFormat, kWidestHead>{work});
}

/// An item is one byte.
struct PackFlags {
  const bool* flags;
  int64_t n_columns, n_line_bytes;
  bool inverts;
  uint8_t* bits;

  DROPCAST_DEVICE void operator()(Solo /*team*/, int64_t item) const {
    const int64_t column = item % n_line_bytes * 8;
    const bool* own = flags + item / n_line_bytes * n_columns;
    uint32_t byte = 0;
    DROPCAST_EACH(i) byte |= column + i < n_columns && own[column + i] != inverts ? 1U << i : 0U;
    bits[item] = static_cast<uint8_t>(byte);
  }
};

}  // namespace

void attention_on_gpu(const AttentionWork& work) {
  if (work.format == Format::kHalf) return launch_attention<Format::kHalf>(work);
  if (work.format == Format::kBFloat) return launch_attention<Format::kBFloat>(work);
  launch_attention<Format::kFloat>(work);
}

void pack_flags_on_gpu(const bool* flags, int64_t n_lines, int64_t n_columns, bool inverts,
                       int64_t n_line_bytes, void* bits) {
  launch<Solo>("pack_flags", n_lines * n_line_bytes,
               PackFlags{flags, n_columns, n_line_bytes, inverts, static_cast<uint8_t*>(bits)});
}

}  // namespace dropcast
