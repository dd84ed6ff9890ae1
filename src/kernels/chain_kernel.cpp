// The GPU interprets a chain's steps on vectors of 8 neighbours, which stay in registers.

#include "gpu/launch.h"
#include "gpu/vectors.h"
#include "kernels/chain_steps.h"

namespace dropcast {
namespace {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

struct ScalarMath {
  static DROPCAST_DEVICE float of(float x) { return x; }
  static DROPCAST_DEVICE float below(float x, float y, float a, float b) { return x < y ? a : b; }
  static DROPCAST_DEVICE float exp(float x) { return expf(x); }
  static DROPCAST_DEVICE float expm1(float x) { return expm1f(x); }
  static DROPCAST_DEVICE float erf(float x) { return erff(x); }
  static DROPCAST_DEVICE float tanh(float x) { return tanhf(x); }
};

#define DROPCAST_CHAIN_INLINE DROPCAST_DEVICE
#include "kernels/chain_functions.inc"
#undef DROPCAST_CHAIN_INLINE

/// Where one of a thread's vectors lies.
struct VectorPlace {
  uint32_t item, line, column;
  int n;  ///< Of its numbers that lie in the line. A vector with none is skipped.
};

template <Format kParts>
DROPCAST_DEVICE void store_split(void* base, Stretch place, int64_t n_columns, const Vector& x) {
  constexpr int kCut = kParts == Format::kBFloat ? 16 : 13;
  Vector high;
  Vector low;
  DROPCAST_EACH(i) {
    high[i] = high_part(x[i], kCut);
    low[i] = high_part(x[i] - high[i], kCut);
  }
  store_vector<kParts>(base, place, low);
  DROPCAST_FOR(copy, 2) {
    place.offset += n_columns;
    store_vector<kParts>(base, place, high);
  }
}

#define DROPCAST_EACH_VECTOR(v) DROPCAST_FOR(v, kVectors) if (places[v].n > 0)

/// A thread has `kVectors`. With `kByLine`, a warp has one whole line.
template <int kVectors, bool kByLine>
struct ChainKernel {
  static constexpr BlockShape kBlock{256, kByLine, 0, kVectors == 2 ? 4 : kVectors == 3 ? 3 : 1};
  static constexpr int kWarps = kBlock.n_threads / Warp::kSize;
  using Places = VectorPlace[kVectors];
  using Values = Vector[kVectors];

  ChainWork work;
  Divisor line_vectors, lines, samples;

  DROPCAST_DEVICE VectorPlace place_of(const Thread& thread, int v) const {
    uint32_t index = kByLine ? thread.block * kWarps + thread.index / Warp::kSize
                             : (thread.block * kVectors + v) * kBlock.n_threads + thread.index;
    const uint32_t column =
        kVector * (kByLine ? thread.lane + Warp::kSize * v : line_vectors.take(index));
    const uint32_t line = lines.take(index);
    const int n_left = static_cast<int>(work.n_columns) - static_cast<int>(column);
    return {index, line, column, index >= work.n_items ? 0 : n_left < kVector ? n_left : kVector};
  }

  DROPCAST_DEVICE Stretch stretch_of(const ChainStep& step, const VectorPlace& place) const {
    const uint32_t item = step.is_shared ? samples.quotient(place.item) : place.item;
    return {
        item * step.item_stride + place.line * step.line_stride + place.column * step.column_stride,
        place.n, step.is_aligned, step.column_stride};
  }

  DROPCAST_DEVICE void watch(const ChainStep& step, const Places& places, const Values& x) const {
    if (step.limit == 0) return;
    bool is_within = true;
    DROPCAST_EACH_VECTOR(v) {
      if (places[v].n == kVector) {
        DROPCAST_EACH(i) is_within &= fabsf(x[v][i]) <= step.limit;
      } else {
        DROPCAST_EACH(i) is_within &= fabsf(x[v][i]) <= step.limit || i >= places[v].n;
      }
    }
    if (!is_within) *work.overflow = 1;
  }

  DROPCAST_DEVICE void combine(const ChainStep& step, const Places& places, Values& x) const {
    Stretch stretches[kVectors];
    DROPCAST_FOR(v, kVectors) stretches[v] = stretch_of(step, places[v]);
    Values y;
    load_vectors(step.format, step.data, stretches, y);
    watch(step, places, y);
    if (step.kind == StepKind::kMultiply) {
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] *= y[v][i];
    } else if (step.kind == StepKind::kDivide) {
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] /= y[v][i];
    } else {
      // x starts as -0, to which a load adds.
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] += step.a * y[v][i];
    }
  }

  DROPCAST_DEVICE void store(const ChainStep& step, const Stretch& place, const Vector& x) const {
    switch (step.format) {
      case Format::kFloat:
        return store_vector<Format::kFloat>(step.data, place, x);
      case Format::kHalf:
        return store_vector<Format::kHalf>(step.data, place, x);
      case Format::kBFloat:
        return store_vector<Format::kBFloat>(step.data, place, x);
      case Format::kSplitBFloat:
        return store_split<Format::kBFloat>(step.data, place, work.n_columns, x);
      case Format::kSplitTf32:
        return store_split<Format::kFloat>(step.data, place, work.n_columns, x);
    }
  }

  static DROPCAST_DEVICE void mask(const ChainStep& step, const Places& places, Values& x) {
    uint32_t keeps[kVectors] = {};
    DROPCAST_EACH_VECTOR(v) {
      keeps[v] = static_cast<const uint8_t*>(
          step.data)[places[v].item * step.item_stride + places[v].line * step.line_stride +
                     places[v].column / kVector];
    }
    DROPCAST_FOR(v, kVectors) DROPCAST_EACH(i) {
      x[v][i] = (keeps[v] >> i & 1) != 0 ? x[v][i] * step.a + step.b : x[v][i] * 0 + step.c;
    }
  }

  template <typename Term>
  static DROPCAST_DEVICE float line_sum(const Warp& warp, const Places& places, const Values& x,
                                        const Term& term) {
    float sum = 0;
    DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) sum += i < places[v].n ? term(x[v][i]) : 0;
    return team_sum(warp, sum);
  }

  DROPCAST_DEVICE void normalise(const Warp& warp, const ChainStep& step, const Places& places,
                                 Values& x) const {
    const auto itself = [](float y) { return y; };
    const auto n = static_cast<float>(work.n_columns);
    float factor = 0;
    if (step.kind == StepKind::kSoftmax) {
      float top = -INFINITY;
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) top = i < places[v].n ? fmaxf(top, x[v][i]) : top;
      top = team_max(warp, top);
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] = expf(x[v][i] - top);
      factor = 1 / line_sum(warp, places, x, itself);
    } else {
      const float mean =
          step.kind == StepKind::kRmsNorm ? 0 : line_sum(warp, places, x, itself) / n;
      DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] -= mean;
      factor = 1 / sqrtf(line_sum(warp, places, x, [](float y) { return y * y; }) / n + step.a);
    }
    DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] *= factor;
  }

  DROPCAST_DEVICE void operator()(const Thread& thread) const {
    Places places;
    Values x;
    DROPCAST_FOR(v, kVectors) {
      places[v] = place_of(thread, v);
      DROPCAST_EACH(i) x[v][i] = -0.0F;
    }
    for (int index = 0; index < work.n_steps; ++index) {
      const ChainStep& step = work.steps[index];
      if (step.kind <= StepKind::kDivide) {
        combine(step, places, x);
      } else if (step.kind == StepKind::kStore) {
        watch(step, places, x);
        DROPCAST_EACH_VECTOR(v) store(step, stretch_of(step, places[v]), x[v]);
      } else if (step.kind == StepKind::kMask) {
        mask(step, places, x);
      } else if (step.kind < StepKind::kLayerNorm) {
        apply_function<ScalarMath>(step, [&](const auto& function) {
          DROPCAST_EACH_VECTOR(v) DROPCAST_EACH(i) x[v][i] = function(x[v][i]);
        });
      } else if constexpr (kByLine) {
        normalise(thread, step, places, x);
      }
    }
  }
};

#undef DROPCAST_EACH_VECTOR

// NOLINTEND(modernize-avoid-c-arrays)

template <int kVectors, bool kByLine>
void launch_chain(const ChainWork& work) {
  using Kernel = ChainKernel<kVectors, kByLine>;
  const int64_t n_line_vectors = ceil_div(work.n_columns, kVector);
  const int64_t n_lines = work.n_items * work.n_lines;
  const bool stores = work.steps[work.n_steps - 1].kind == StepKind::kStore;
  launch_blocks(stores ? "chain" : "watch",
                kByLine ? ceil_div(n_lines, Kernel::kWarps)
                        : ceil_div(n_lines * n_line_vectors, kVectors * Kernel::kBlock.n_threads),
                Kernel{work, Divisor::of(n_line_vectors), Divisor::of(work.n_lines),
                       Divisor::of(work.n_samples)});
}

}  // namespace

void chain_on_gpu(const ChainWork& work) {
  constexpr int kWarpColumns = Warp::kSize * kVector;
  if (!work.takes_lines) return launch_chain<2, false>(work);
  if (work.n_columns <= 3 * kWarpColumns) return launch_chain<3, true>(work);
  launch_chain<kLongestLine / kWarpColumns, true>(work);
}

}  // namespace dropcast
