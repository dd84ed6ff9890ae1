#include "kernels/group_norm_kernel.h"

#include "gpu/launch.h"
#include "gpu/vectors.h"
#include "support/range.h"

namespace dropcast {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

/// A block takes up to 32 vectors of channels over one piece of an item's lines, and gives each
/// channel's mean and squared distances. It sums about the piece's first line, so little cancels.
struct PieceMoments {
  static constexpr int kThreads = 256;
  using Parts = float[2 * kVector][kThreads + 1];
  static constexpr BlockShape kBlock{kThreads, true, sizeof(Parts)};

  GroupScales work;
  Divisor width, bands, pieces;
  bool is_aligned;

  /// Of at most `n` channels.
  DROPCAST_DEVICE Stretch place_of(int64_t line, int64_t channel, int64_t n) const {
    return {line * work.n_channels + channel, static_cast<int>(n < kVector ? n : kVector),
            is_aligned};
  }

  DROPCAST_DEVICE void operator()(const Thread& thread) const {
    uint32_t item = thread.block;
    const int64_t first_channel = int64_t{bands.take(item)} * width.value * kVector;
    const uint32_t piece = pieces.take(item);
    const int64_t n_left = work.n_lines - piece * GroupScales::kPieceLines;
    const auto n_lines = static_cast<uint32_t>(
        n_left < GroupScales::kPieceLines ? n_left : GroupScales::kPieceLines);
    const int64_t first_line = item * work.n_lines + piece * GroupScales::kPieceLines;
    const uint32_t n_at_once = width.quotient(kThreads);

    uint32_t own_line = thread.index;
    const int64_t own_channel = first_channel + width.take(own_line) * kVector;
    Vector sums = {};
    Vector squares = {};
    Vector origin[1];
    if (own_line < n_at_once && own_channel < work.n_channels) {
      constexpr int kAtOnce = 4;
      const int64_t n_own = work.n_channels - own_channel;
      load_vectors(work.format, work.x, {place_of(first_line, own_channel, n_own)}, origin);
      for (uint32_t line = own_line; line < n_lines; line += kAtOnce * n_at_once) {
        // Past the piece's end it takes the origin again, which adds nothing.
        Stretch places[kAtOnce];
        DROPCAST_FOR(v, kAtOnce) {
          const uint32_t next = line + v * n_at_once;
          places[v] = place_of(first_line + (next < n_lines ? next : 0), own_channel, n_own);
        }
        Vector x[kAtOnce];
        load_vectors(work.format, work.x, places, x);
        DROPCAST_FOR(v, kAtOnce) DROPCAST_EACH(i) {
          const float distance = x[v][i] - origin[0][i];
          sums[i] += distance;
          squares[i] += distance * distance;
        }
      }
    }
    Parts& parts = *static_cast<Parts*>(thread.shared);
    DROPCAST_EACH(i) {
      parts[i][thread.index] = sums[i];
      parts[kVector + i][thread.index] = squares[i];
    }
    thread.wait_for_block();

    const int64_t channel = first_channel + thread.index;
    if (thread.index >= width.value * kVector || channel >= work.n_channels) return;
    float sum = 0;
    float square = 0;
    for (uint32_t line = 0; line < n_at_once; ++line) {
      sum += parts[thread.index % kVector][line * width.value + thread.index / kVector];
      square +=
          parts[kVector + thread.index % kVector][line * width.value + thread.index / kVector];
    }
    load_vectors(work.format, work.x, {place_of(first_line, channel, 1)}, origin);
    float* pair = work.pieces + 2 * ((item * work.n_channels + channel) * pieces.value + piece);
    pair[0] = origin[0][0] + sum / static_cast<float>(n_lines);
    pair[1] = square - sum * sum / static_cast<float>(n_lines);
  }
};

// NOLINTEND(modernize-avoid-c-arrays)

/// An item is one group of one item, whose pieces are merged in float64 and in a fixed order.
struct MergePieces {
  GroupScales work;
  uint32_t n_pieces;

  DROPCAST_DEVICE void operator()(const Warp& warp, int64_t group) const {
    const int64_t n_channels = work.n_channels / work.n_groups;
    const int64_t first_channel = group % work.n_groups * n_channels;
    const float* pairs = work.pieces + 2 * group * n_channels * n_pieces;
    const double origin = pairs[0] + work.shift[first_channel];
    double sum = 0;
    double squares = 0;
    for (uint32_t i = warp.lane; i < n_channels * n_pieces; i += Warp::kSize) {
      const int64_t n_left = work.n_lines - i % n_pieces * GroupScales::kPieceLines;
      const auto n = static_cast<double>(
          n_left < GroupScales::kPieceLines ? n_left : GroupScales::kPieceLines);
      const double distance = pairs[2 * i] - origin + work.shift[first_channel + i / n_pieces];
      sum += n * distance;
      squares += pairs[2 * i + 1] + n * distance * distance;
    }
    const auto n = static_cast<double>(n_channels * work.n_lines);
    const double shift = team_sum(warp, sum) / n;
    const double variance = team_sum(warp, squares) / n - shift * shift;
    const double factor = 1 / sqrt((variance < 0 ? 0 : variance) + work.epsilon);
    for (int64_t i = warp.lane; i < n_channels; i += Warp::kSize) {
      const int64_t channel = first_channel + i;
      const double scale = work.weight[channel] * factor;
      work.scales[group * n_channels + i] = static_cast<float>(scale);
      work.offsets[group * n_channels + i] =
          static_cast<float>(work.bias[channel] + (work.shift[channel] - origin - shift) * scale);
    }
  }
};

}  // namespace

void group_scales_on_gpu(GroupScales work) {
  const int64_t n_vectors = ceil_div(work.n_channels, kVector);
  const int64_t n_bands = ceil_div(n_vectors, PieceMoments::kThreads / kVector);
  const int64_t n_pieces = ceil_div(work.n_lines, GroupScales::kPieceLines);
  const bool is_aligned =
      work.n_channels % kVector == 0 && reinterpret_cast<uintptr_t>(work.x) % sizeof(Quad) == 0;
  launch_blocks("group_pieces", work.n_items * n_pieces * n_bands,
                PieceMoments{work, Divisor::of(ceil_div(n_vectors, n_bands)), Divisor::of(n_bands),
                             Divisor::of(n_pieces), is_aligned});
  work.x = nullptr;  // The second kernel has no need of it.
  launch<Warp>("group_scales", work.n_items * work.n_groups,
               MergePieces{work, static_cast<uint32_t>(n_pieces)});
}

}  // namespace dropcast
