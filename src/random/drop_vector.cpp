#include "random/drop_vector.h"

#include <array>

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "random/drop_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "random/draw_vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

/// A piece of one row, for the samples of one block.
struct DropSpan {
  const uint64_t* ids;
  uint32_t row;
  uint32_t block;
  int64_t n_elements;
  Range samples;  ///< Within the block.
  const float* input;
  int64_t input_stride;
  float* output;
  int64_t output_stride;
};

HWY_INLINE void drop_span(Key key, const Drop& drop, DropSpan span) {
  const Floats floats;
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(floats));
  const auto threshold = vector_threshold(drop);
  const auto scale = hn::Set(floats, static_cast<float>(drop.scale));
  const auto kept = hn::Set(floats, static_cast<float>(drop.kept));
  const auto dropped = hn::Set(floats, static_cast<float>(drop.dropped));
  const auto apply = [&](hn::Vec<Floats> x, hn::Mask<Floats> keep) HWY_ATTR {
    return hn::MulAdd(x, hn::IfThenElseZero(keep, scale), hn::IfThenElse(keep, kept, dropped));
  };
  int64_t i = 0;
  for (; span.samples.size() == kBlockSamples && i + n_lanes <= span.n_elements; i += n_lanes) {
    for_each_mask(key, span.ids + i, span.row, span.block, threshold,
                  [&](int sample, hn::Mask<Floats> keep) HWY_ATTR {
                    const auto x = hn::LoadU(floats, span.input + sample * span.input_stride + i);
                    hn::StoreU(apply(x, keep), floats,
                               span.output + sample * span.output_stride + i);
                  });
  }
  for (; i < span.n_elements; i += n_lanes) {
    const size_t n = span.n_elements - i;
    for_each_mask(key, span.ids + i, span.row, span.block, threshold,
                  [&](int sample, hn::Mask<Floats> keep) HWY_ATTR {
                    if (sample < span.samples.begin || sample >= span.samples.end) return;
                    const int64_t s = sample - span.samples.begin;
                    const auto x = hn::LoadN(floats, span.input + s * span.input_stride + i, n);
                    hn::StoreN(apply(x, keep), floats, span.output + s * span.output_stride + i, n);
                  });
  }
}

void drop_pieces(const Draw& draw, const Drop& drop, Range pieces, const float* input,
                 float* output) {
  std::array<uint64_t, kDropPiece + HWY_MAX_BYTES / sizeof(float)> ids{};
  const int64_t n_per_outer = ceil_div(draw.n_inner, kDropPiece);
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t outer = piece / n_per_outer;
    const Range inner = Range{0, draw.n_inner}.piece(piece % n_per_outer, kDropPiece);
    fill_ids(draw.ids, outer * draw.n_inner + inner.begin, inner.size(), ids.data());
    for (int64_t row = 0; row < draw.n_rows; ++row) {
      const int64_t line = outer * draw.n_rows + row;
      for (int64_t done = 0; done < draw.n_samples;) {
        const int64_t sample = draw.first_sample + done;
        const int64_t begin = sample % kBlockSamples;
        const Range samples{begin, HWY_MIN(kBlockSamples, begin + draw.n_samples - done)};
        const int64_t offset = (line * draw.n_samples + done) * draw.n_inner + inner.begin;
        drop_span(draw.key, drop,
                  {ids.data(), draw.row_id(row), static_cast<uint32_t>(sample / kBlockSamples),
                   inner.size(), samples,
                   input + (drop.input_is_shared ? line * draw.n_inner + inner.begin : offset),
                   drop.input_is_shared ? 0 : draw.n_inner, output + offset, draw.n_inner});
        done += samples.size();
      }
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(drop_pieces);

void drop_vector(const Draw& draw, const Drop& drop, Range pieces, const float* input,
                 float* output) {
  HWY_DYNAMIC_DISPATCH(drop_pieces)(draw, drop, pieces, input, output);
}

}  // namespace dropcast
#endif
