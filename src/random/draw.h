#pragma once

// Which counter serves which draw, for host and device. docs/reproducibility.md specifies it.

#include <cstdint>

#include "random/philox.h"

namespace dropcast {

/// One counter gives 16 bits to each of a block of samples.
constexpr int kBlockSamples = 8;
/// The row of a draw that all rows share.
constexpr int64_t kEveryRow = 0xFFFFFFFF;
constexpr int kMostAxes = 12;
constexpr uint32_t kAllBits = 1U << 16;
/// Set in a counter's block for draws that need more bits.
constexpr uint32_t kSecondStream = 1U << 31;

DROPCAST_HOST_DEVICE Key site_key(uint64_t seed, uint32_t site) {
  const Words words =
      philox({site, 0, 0, 0}, {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)});
  return {words.w0, words.w1};
}

/// What one step along an axis adds to an element's id. Axis 0 is the last one.
DROPCAST_HOST_DEVICE uint64_t axis_step(uint32_t axis_from_last) {
  if (axis_from_last < 2) return uint64_t{1} << (32 * axis_from_last);
  const Words words = philox({axis_from_last, 0, 0, 0}, {});
  return words.w0 | (static_cast<uint64_t>(words.w1) << 32);
}

/// The axes of one row of a value, in memory order. An id depends on the coordinates alone, so
/// padding and memory format don't change it.
struct ElementIds {
  int n_axes = 0;
  // NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.
  int64_t sizes[kMostAxes] = {};
  uint64_t steps[kMostAxes] = {};
  // NOLINTEND(modernize-avoid-c-arrays)
  uint64_t first = 0;

  DROPCAST_HOST_DEVICE uint64_t at(int64_t position) const {
    uint64_t id = first;
    for (int axis = n_axes - 1; axis >= 0; --axis) {
      id += static_cast<uint64_t>(position % sizes[axis]) * steps[axis];
      position /= sizes[axis];
    }
    return id;
  }
};

/// One site's draws for one tile, laid out as [n_outer, n_rows, n_samples, n_inner].
struct Draw {
  Key key;
  int64_t n_outer = 1;
  int64_t n_rows = 1;
  int64_t n_samples = 1;
  int64_t n_inner = 1;
  int64_t first_sample = 0;
  const int64_t* row_ids = nullptr;  ///< On the device. Null if all rows share their draws.
  ElementIds ids;

  /// On the GPU. If set, it stands for `first_sample`, so that a replay can draw other samples.
  const int64_t* counter = nullptr;

  DROPCAST_HOST_DEVICE int64_t start() const {
    return counter != nullptr ? *counter : first_sample;
  }
  /// With a counter, as many as the samples may touch, wherever they start.
  DROPCAST_HOST_DEVICE int64_t n_blocks() const {
    const int64_t n_before = counter != nullptr ? kBlockSamples - 1 : first_sample % kBlockSamples;
    return (n_before + n_samples - 1) / kBlockSamples + 1;
  }
  DROPCAST_HOST_DEVICE uint32_t row_id(int64_t row) const {
    return static_cast<uint32_t>(row_ids == nullptr ? kEveryRow : row_ids[row]);
  }
  /// An item is one element of one row, for one block of samples.
  DROPCAST_HOST_DEVICE int64_t n_items() const { return n_outer * n_rows * n_blocks() * n_inner; }
};

/// What dropout makes of an element x: `x * scale + kept` or `x * 0 + dropped`.
struct Drop {
  uint32_t threshold = 0;  ///< An element is kept if its 16 bits are at least this.
  double scale = 1;
  double kept = 0;
  double dropped = 0;
  bool input_is_shared = false;  ///< The input has no axis of samples.
  /// If not 0, each run of this many samples drops an element as often as its rate says, rounded at
  /// random. A multiple of `kBlockSamples`.
  uint32_t stratum = 0;
};

DROPCAST_HOST_DEVICE uint32_t sample_bits(Words words, int sample_in_block) {
  const int index = sample_in_block / 2;
  const uint32_t low_pair = index == 0 ? words.w0 : words.w1;
  const uint32_t high_pair = index == 2 ? words.w2 : words.w3;
  return ((index < 2 ? low_pair : high_pair) >> (16 * (sample_in_block % 2))) & 0xFFFFU;
}

/// Bit i says whether sample i of the counter's block keeps the element.
///
/// In a stratum, the samples that drop it are a uniform choice without replacement, made one
/// sample at a time (Knuth's algorithm S). These are the masks that a Latin hypercube gives.
DROPCAST_HOST_DEVICE uint32_t keep_bits(Words counter, Key key, const Drop& drop) {
  const uint32_t block = counter.w3;
  uint32_t n_remaining = drop.stratum;
  uint32_t n_to_drop = 0;
  if (drop.stratum != 0) {
    counter.w3 -= block % (drop.stratum / kBlockSamples);
    const Words rounding =
        philox({counter.w0, counter.w1, counter.w2, counter.w3 | kSecondStream}, key);
    n_to_drop = (drop.threshold * drop.stratum + (rounding.w0 >> 16)) >> 16;
  }
  uint32_t bits = 0;
  for (; counter.w3 <= block; ++counter.w3) {
    const Words words = philox(counter, key);
    bits = 0;
    for (int sample = 0; sample < kBlockSamples; ++sample, --n_remaining) {
      const uint32_t draw = sample_bits(words, sample);
      const bool keeps =
          drop.stratum == 0 ? draw >= drop.threshold : draw * n_remaining >= n_to_drop << 16;
      n_to_drop -= keeps ? 0 : 1;
      bits |= (keeps ? 1U : 0U) << sample;
    }
  }
  return bits;
}

/// Where one item lies, and its counter.
struct Item {
  Words counter;
  int64_t shared_offset = 0;  ///< In a value that has no axis of samples.
  int64_t offset = 0;         ///< Of the block's first sample, which may lie before the tile.
  int begin = 0;              ///< The block's samples that are in the tile, if any.
  int end = 0;
};

DROPCAST_HOST_DEVICE Words with_id(Words counter, uint64_t id) {
  return {static_cast<uint32_t>(id), static_cast<uint32_t>(id >> 32), counter.w2, counter.w3};
}

DROPCAST_HOST_DEVICE Item find_item(const Draw& draw, int64_t index) {
  const int64_t inner = index % draw.n_inner;
  const int64_t block = draw.start() / kBlockSamples + index / draw.n_inner % draw.n_blocks();
  const int64_t line = index / draw.n_inner / draw.n_blocks();
  const uint64_t id = draw.ids.at(line / draw.n_rows * draw.n_inner + inner);
  const int64_t sample = block * kBlockSamples - draw.start();
  const int64_t n_left = draw.n_samples - sample;
  return {with_id({0, 0, draw.row_id(line % draw.n_rows), static_cast<uint32_t>(block)}, id),
          line * draw.n_inner + inner, (line * draw.n_samples + sample) * draw.n_inner + inner,
          static_cast<int>(sample < 0 ? -sample : 0),
          static_cast<int>(n_left < kBlockSamples ? n_left : kBlockSamples)};
}

/// Dropout for one item, computed in `Math`.
template <typename Math, typename T>
DROPCAST_HOST_DEVICE void drop_item(const Draw& draw, const Drop& drop, int64_t index,
                                    const T* input, T* output) {
  const Item item = find_item(draw, index);
  if (item.begin >= item.end) return;
  const uint32_t bits = keep_bits(item.counter, draw.key, drop);
  for (int sample = item.begin; sample < item.end; ++sample) {
    const int64_t offset = item.offset + sample * draw.n_inner;
    const auto x = static_cast<Math>(input[drop.input_is_shared ? item.shared_offset : offset]);
    const bool keep = ((bits >> sample) & 1U) != 0;
    output[offset] = static_cast<T>(x * static_cast<Math>(keep ? drop.scale : 0) +
                                    static_cast<Math>(keep ? drop.kept : drop.dropped));
  }
}

/// Uniform numbers in (0, 1) for one item, with 23 random bits each.
DROPCAST_HOST_DEVICE void uniform_item(const Draw& draw, int64_t index, float* output) {
  Item item = find_item(draw, index);
  const Words high = philox(item.counter, draw.key);
  item.counter.w3 |= kSecondStream;
  const Words low = philox(item.counter, draw.key);
  for (int sample = item.begin; sample < item.end; ++sample) {
    const uint32_t bits = (sample_bits(high, sample) << 7) | (sample_bits(low, sample) >> 9);
    output[item.offset + sample * draw.n_inner] = (static_cast<float>(bits) + 0.5F) * 0x1p-23F;
  }
}

}  // namespace dropcast
