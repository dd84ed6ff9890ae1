#include <cmath>

#include "gpu/launch.h"
#include "sampler/softmax_moments.h"

namespace dropcast {
namespace {

/// Of the logits `step` apart from `x` on, which the team divides.
template <typename Team>
DROPCAST_DEVICE Normaliser find_normaliser(const Team& team, const float* x, int64_t step,
                                           int32_t n_classes) {
  float own_top = -INFINITY;
  int32_t best = n_classes;
  for (int32_t c = team.lane; c < n_classes; c += Team::kSize) {
    if (!(x[c * step] > own_top)) continue;
    own_top = x[c * step];
    best = c;
  }
  const float top = team_max(team, own_top);
  best = -team_max(team, own_top == top ? -best : -n_classes);  // The first of a tie.
  // The best class's term is 1. Leaving it out keeps a small entropy's digits.
  float rest = 0;
  float weighted = 0;
  for (int32_t c = team.lane; c < n_classes; c += Team::kSize) {
    const float distance = x[c * step] - top;
    const float term = expf(distance);
    rest += c == best ? term - 1 : term;
    weighted += term > 0 ? term * distance : 0;
  }
  rest = team_sum(team, rest);
  weighted = team_sum(team, weighted);
  const float factor = 1 / (1 + rest);
  return {top, factor, log1pf(rest) - weighted * factor, best};
}

/// An item is one unit of one sample.
struct FindNormalisers {
  SoftmaxMoments work;

  template <typename Team>
  DROPCAST_DEVICE void operator()(const Team& team, int64_t item) const {
    const int64_t sample = item / work.layout.n_units;
    const float* x = work.logits + sample * work.item_stride +
                     (item - sample * work.layout.n_units) * work.unit_stride;
    const Normaliser normaliser =
        find_normaliser(team, x, work.class_stride, static_cast<int32_t>(work.layout.n_classes));
    if (team.lane == 0) work.normalisers[item] = normaliser;
  }
};

/// Sums about the first sample, so that nothing cancels. They stay in registers.
struct Sums {
  double origin;
  double sum = 0;
  double squares = 0;

  DROPCAST_DEVICE void add(float x) {
    sum += x - origin;
    squares += (x - origin) * (x - origin);
  }

  template <typename Team>
  DROPCAST_DEVICE void write(const Team& team, int64_t n_samples, double* pair) const {
    const double all = team_sum(team, sum);
    const double shift = all / static_cast<double>(n_samples);
    const double about_mean = team_sum(team, squares) - all * shift;
    if (team.lane != 0) return;
    pair[0] = origin + shift;
    pair[1] = about_mean < 0 ? 0 : about_mean;
  }
};

/// An item is one class of one unit of one row, whose samples the team divides. The first class
/// takes the unit's entropy too.
struct SumSamples {
  SoftmaxMoments work;

  template <typename Team>
  DROPCAST_DEVICE void operator()(const Team& team, int64_t item) const {
    const ClassLayout& layout = work.layout;
    const int64_t row = item / layout.n_logits();
    const int64_t within = item - row * layout.n_logits();
    // Neighbouring threads read neighbouring logits.
    const bool by_class = work.class_stride == 1;
    const int64_t n_inner = by_class ? layout.n_classes : layout.n_units;
    const int64_t unit = by_class ? within / n_inner : within % n_inner;
    const int64_t c = by_class ? within % n_inner : within / n_inner;
    const float* x =
        work.logits + row * work.n_samples * work.item_stride + unit * work.unit_stride;
    const auto normaliser_of = [&](int64_t sample) {
      if (work.normalisers != nullptr)
        return work.normalisers[(row * work.n_samples + sample) * layout.n_units + unit];
      return find_normaliser(Solo{}, x + sample * work.item_stride, work.class_stride,
                             static_cast<int32_t>(layout.n_classes));
    };
    const auto probability = [&](int64_t sample, const Normaliser& own) {
      return expf(x[sample * work.item_stride + c * work.class_stride] - own.top) * own.factor;
    };

    const Normaliser first = normaliser_of(0);
    Sums probabilities{probability(0, first)};
    Sums entropies{first.entropy};
    Sums votes{0};
    for (int64_t sample = team.lane; sample < work.n_samples; sample += Team::kSize) {
      const Normaliser own = normaliser_of(sample);
      probabilities.add(probability(sample, own));
      if (c == 0) entropies.add(own.entropy);
      if (layout.has_votes && own.best == c) votes.add(1);
    }
    double* pairs = work.pairs + 2 * row * layout.n_features();
    const int64_t feature =
        layout.has_classes_first ? c * layout.n_units + unit : unit * layout.n_classes + c;
    probabilities.write(team, work.n_samples, pairs + 2 * feature);
    pairs += 2 * layout.n_logits();
    if (c == 0) entropies.write(team, work.n_samples, pairs + 2 * unit);
    if (layout.has_votes) votes.write(team, work.n_samples, pairs + 2 * (layout.n_units + feature));
  }
};

}  // namespace

void softmax_moments_on_gpu(const SoftmaxMoments& work) {
  const ClassLayout& layout = work.layout;
  const int64_t n_softmaxes = work.n_rows * work.n_samples * layout.n_units;
  if (work.class_stride == 1 && layout.n_classes > Warp::kSize) {
    launch<Warp>("normalisers", n_softmaxes, FindNormalisers{work});
  } else if (work.normalisers != nullptr) {
    launch<Solo>("normalisers", n_softmaxes, FindNormalisers{work});
  }
  // The choice does not depend on the rows, so neither does a row's rounding.
  constexpr int64_t kFewLogits = 128;
  if (layout.n_logits() <= kFewLogits && work.n_samples > Warp::kSize) {
    launch<Warp>("moments", work.n_rows * layout.n_logits(), SumSamples{work});
  } else {
    launch<Solo>("moments", work.n_rows * layout.n_logits(), SumSamples{work});
  }
}

}  // namespace dropcast
