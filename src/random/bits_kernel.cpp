// A site's masks as bits, so that the kernels which apply them know nothing of the generator.

#include "random/bits_kernel.h"

#include "gpu/launch.h"

namespace dropcast {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

/// A thread draws one word, which is 32 elements, for a block of samples.
template <bool kStratified>
struct MaskBits {
  static constexpr BlockShape kBlock{256, false, 0, 4};

  Draw draw;
  Drop drop;
  Divisor axes[kMostAxes];
  Divisor words, blocks, rows, line_bytes;
  uint32_t n_columns;
  uint32_t* bits;

  DROPCAST_DEVICE uint64_t id_at(uint32_t position) const {
    uint64_t id = draw.ids.first;
    for (int axis = draw.ids.n_axes - 1; axis >= 0; --axis)
      id += axes[axis].take(position) * draw.ids.steps[axis];
    return id;
  }

  /// Sets `bit` for each sample that keeps the element.
  DROPCAST_DEVICE void draw_element(Words counter, uint32_t bit,
                                    uint32_t (&keeps)[kBlockSamples]) const {
    if constexpr (kStratified) {
      const uint32_t samples = keep_bits(counter, draw.key, drop);
      DROPCAST_FOR(sample, kBlockSamples) keeps[sample] |= (samples >> sample & 1) * bit;
    } else {
      const Words random = philox(counter, draw.key);
      const uint32_t pairs[4] = {random.w0, random.w1, random.w2, random.w3};
      const uint32_t limit = drop.threshold << 16;
      DROPCAST_FOR(i, 4) {
        if (pairs[i] << 16 >= limit) keeps[2 * i] |= bit;
        if (pairs[i] >= limit) keeps[2 * i + 1] |= bit;
      }
    }
  }

  DROPCAST_DEVICE void operator()(const Thread& thread) const {
    uint32_t index = thread.block * kBlock.n_threads + thread.index;
    const uint32_t word = words.take(index);
    const int64_t block = draw.start() / kBlockSamples + blocks.take(index);
    const int64_t first_item = index * draw.n_samples;
    const uint32_t row = rows.take(index);
    const int64_t first_sample = block * kBlockSamples - draw.start();
    if (index >= draw.n_outer || first_sample >= draw.n_samples) return;

    const Words counter{0, 0, draw.row_id(row), static_cast<uint32_t>(block)};
    const uint64_t step = draw.ids.steps[draw.ids.n_axes - 1];
    uint32_t keeps[kBlockSamples] = {};
    uint64_t id = 0;
    // At a rate of 1 the limit would not fit, and nothing is kept.
    for (uint32_t byte = 0; byte < 4 && drop.threshold < kAllBits; ++byte) {
      uint32_t line = 4 * word + byte;
      const uint32_t column = line_bytes.take(line) * 8;
      if (byte == 0 || column == 0)
        id = id_at(index * static_cast<uint32_t>(draw.n_inner) + line * n_columns + column);
      DROPCAST_EACH(element) {
        draw_element(with_id(counter, id), 1U << (8 * byte + element), keeps);
        id += step;
      }
    }
    DROPCAST_FOR(i, kBlockSamples) {
      const int64_t sample = first_sample + i;
      if (sample >= 0 && sample < draw.n_samples)
        bits[(first_item + sample) * words.value + word] = keeps[i];
    }
  }
};

// NOLINTEND(modernize-avoid-c-arrays)

template <bool kStratified>
void launch_mask_bits(const Draw& draw, const Drop& drop, const BitLines& lines, void* bits) {
  MaskBits<kStratified> work{draw,
                             drop,
                             {},
                             Divisor::of(lines.n_words),
                             Divisor::of(draw.n_blocks()),
                             Divisor::of(draw.n_rows),
                             Divisor::of(lines.n_line_bytes),
                             static_cast<uint32_t>(lines.n_columns),
                             static_cast<uint32_t*>(bits)};
  for (int axis = 0; axis < draw.ids.n_axes; ++axis)
    work.axes[axis] = Divisor::of(draw.ids.sizes[axis]);
  const int64_t n_threads = draw.n_outer * draw.n_rows * draw.n_blocks() * lines.n_words;
  launch_blocks("bits", (n_threads - 1) / work.kBlock.n_threads + 1, work);
}

}  // namespace

void mask_bits_on_gpu(const Draw& draw, const Drop& drop, const BitLines& lines, void* bits) {
  if (drop.stratum == 0) return launch_mask_bits<false>(draw, drop, lines, bits);
  launch_mask_bits<true>(draw, drop, lines, bits);
}

}  // namespace dropcast
