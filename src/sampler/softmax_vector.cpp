#include "sampler/softmax_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "sampler/softmax_vector.cpp"
#include <hwy/foreach_target.h>
// The next two must follow that one.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/vector_math.inc"

/// Enough units for their stores to have landed before the vectors load them.
constexpr int64_t kUnits = 64;
using Units = std::array<float, kUnits>;

struct SoftmaxBlock {
  std::array<Units, kMostVectorClasses> values;  ///< The logits, and then the probabilities.
  Units entropies;
  Units votes;
};

HWY_INLINE void normalise_units(SoftmaxBlock& block, int64_t n_classes, int64_t first) {
  using Math = VectorMath;
  const auto load = [&](int64_t c) HWY_ATTR { return hn::LoadU(kFloats, &block.values[c][first]); };
  X top = load(0);
  X best = Math::of(0);
  for (int64_t c = 1; c < n_classes; ++c) {
    best = Math::below(top, load(c), Math::of(static_cast<float>(c)), best);
    top = Math::below(top, load(c), load(c), top);
  }
  // Apart from the best's weight of 1, small ones are not rounded away.
  X others = Math::of(0);
  X moment = Math::of(0);
  for (int64_t c = 0; c < n_classes; ++c) {
    const X distance = load(c) - top;
    const X weight = Math::exp(distance);
    hn::StoreU(weight, kFloats, &block.values[c][first]);
    others += hn::IfThenZeroElse(hn::Eq(best, Math::of(static_cast<float>(c))), weight);
    moment = hn::MulAdd(weight, hn::Max(distance, Math::of(-100)), moment);
  }
  const X sum = others + Math::of(1);
  for (int64_t c = 0; c < n_classes; ++c)
    hn::StoreU(load(c) / sum, kFloats, &block.values[c][first]);
  hn::StoreU(hn::Log1p(kFloats, others) - moment / sum, kFloats, &block.entropies[first]);
  hn::StoreU(best, kFloats, &block.votes[first]);
}

void softmax_units(const ClassLayout& given, const float* logits,
                   const std::array<int64_t, 3>& strides, Range units, float* features) {
  const ClassLayout layout = given;  // A copy, which the stores can't alias.
  const auto [item_stride, unit_stride, class_stride] = strides;
  const int64_t class_step = layout.has_classes_first ? layout.n_units : 1;
  const int64_t unit_step = layout.has_classes_first ? 1 : layout.n_classes;
  const auto for_each_unit = [&](Range some, const auto& visit) {
    int64_t item = some.begin / layout.n_units;
    int64_t unit = some.begin % layout.n_units;
    for (int64_t i = 0; i < some.size(); ++i) {
      visit(i, item, unit);
      if (++unit < layout.n_units) continue;
      unit = 0;
      ++item;
    }
  };
  SoftmaxBlock block;  // NOLINT(*-member-init)
  for (int64_t c = 0; c < layout.n_classes; ++c) block.values[c].fill(0);
  for (int64_t piece = 0; piece * kUnits < units.size(); ++piece) {
    const Range some = units.piece(piece, kUnits);
    for_each_unit(some, [&](int64_t i, int64_t item, int64_t unit) {
      const float* own = logits + item * item_stride + unit * unit_stride;
      for (int64_t c = 0; c < layout.n_classes; ++c) block.values[c][i] = own[c * class_stride];
    });
    for (int64_t first = 0; first < some.size(); first += hn::MaxLanes(kFloats))
      normalise_units(block, layout.n_classes, first);
    for_each_unit(some, [&](int64_t i, int64_t item, int64_t unit) {
      float* all = features + item * layout.n_features();
      float* own = all + unit * unit_step;
      for (int64_t c = 0; c < layout.n_classes; ++c) own[c * class_step] = block.values[c][i];
      all[layout.n_logits() + unit] = block.entropies[i];
      if (!layout.has_votes) return;
      float* votes = own + layout.n_logits() + layout.n_units;
      const auto best = static_cast<int64_t>(block.votes[i]);
      for (int64_t c = 0; c < layout.n_classes; ++c) votes[c * class_step] = c == best ? 1 : 0;
    });
  }
}

}  // namespace
}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(softmax_units);

void softmax_vector(const ClassLayout& layout, const float* logits,
                    const std::array<int64_t, 3>& strides, Range units, float* features) {
  HWY_DYNAMIC_DISPATCH(softmax_units)(layout, logits, strides, units, features);
}

}  // namespace dropcast
#endif
