// The CPU takes a block that fits its first cache through a chain's steps, one step at a time.

#include <array>
#include <cmath>
#include <utility>

#include "kernels/chain_steps.h"
#include "random/drop_vector.h"

#ifndef DROPCAST_CHAIN_PIECES
#define DROPCAST_CHAIN_PIECES
namespace dropcast {

/// A piece is the same lines, or the same part of one line, in each of a group of items. With a
/// mask the group is the samples of a row.
struct ChainPieces {
  static constexpr int64_t kBlockElements = kLongestLine;

  /// The elements of one item in a piece. Masks need room for their ids too.
  static int64_t room(const Draw* draw) { return draw != nullptr ? kDropPiece : kBlockElements; }

  ChainPieces(const ChainWork& work, const Draw* draw)
      : n_columns(work.takes_lines ? work.n_columns : std::min(work.n_columns, room(draw))),
        n_lines(std::clamp<int64_t>(room(draw) / n_columns, 1, work.n_lines)),
        n_items(draw != nullptr ? draw->n_samples : kBlockElements / (n_lines * n_columns)),
        n_across(ceil_div(work.n_columns, n_columns)),
        n_down(ceil_div(work.n_lines, n_lines)),
        n_groups(ceil_div(work.n_items, n_items)) {}

  int64_t n_columns, n_lines, n_items;  ///< Of a whole piece.
  int64_t n_across, n_down, n_groups;
};

}  // namespace dropcast
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/chain_vector.cpp"
#include <hwy/foreach_target.h>
// The next two must follow that one.
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

#include "kernels/vector_math.inc"

#define DROPCAST_CHAIN_INLINE HWY_INLINE
#include "kernels/chain_functions.inc"
#undef DROPCAST_CHAIN_INLINE

/// Writes `function(x, load)` for each vector of a line. `load` takes the same places of another.
template <typename Function>
HWY_INLINE void map_line(const float* from, float* to, int64_t n, const Function& function) {
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(kFloats));
  int64_t i = 0;
  for (; i + n_lanes <= n; i += n_lanes) {
    const auto load = [i](const float* line) { return hn::LoadU(kFloats, line + i); };
    hn::StoreU(function(load(from), load), kFloats, to + i);
  }
  if (i == n) return;
  const auto load = [i, n](const float* line) { return hn::LoadN(kFloats, line + i, n - i); };
  hn::StoreN(function(load(from), load), kFloats, to + i, n - i);
}

/// Folds a line into a vector, with `absent` in the places past its end.
template <typename Fold>
HWY_INLINE X fold_line(const float* line, int64_t n, X result, X absent, const Fold& fold) {
  const auto n_lanes = static_cast<int64_t>(hn::Lanes(kFloats));
  int64_t i = 0;
  for (; i + n_lanes <= n; i += n_lanes) result = fold(result, hn::LoadU(kFloats, line + i));
  return i == n ? result : fold(result, hn::LoadNOr(absent, kFloats, line + i, n - i));
}

HWY_INLINE float line_sum(const float* line, int64_t n) {
  const X zero = hn::Zero(kFloats);
  return hn::ReduceSum(kFloats, fold_line(line, n, zero, zero, [](X sum, X x) { return sum + x; }));
}

void normalise(const ChainStep& step, const float* from, float* to, int64_t n) {
  using Math = VectorMath;
  if (step.kind == StepKind::kSoftmax) {
    const X lowest = Math::of(-INFINITY);
    const X top = hn::MaxOfLanes(
        kFloats, fold_line(from, n, lowest, lowest, [](X a, X b) { return hn::Max(a, b); }));
    map_line(from, to, n, [&](X x, auto) { return Math::exp(x - top); });
    const X factor = Math::of(1 / line_sum(to, n));
    return map_line(to, to, n, [&](X x, auto) { return x * factor; });
  }
  const auto count = static_cast<float>(n);
  const X mean = Math::of(step.kind == StepKind::kRmsNorm ? 0 : line_sum(from, n) / count);
  const X squares = fold_line(from, n, hn::Zero(kFloats), mean,
                              [&](X sum, X x) { return hn::MulAdd(x - mean, x - mean, sum); });
  const X factor = Math::of(1 / std::sqrt(hn::ReduceSum(kFloats, squares) / count + step.a));
  map_line(from, to, n, [&](X x, auto) { return (x - mean) * factor; });
}

/// Some items of a piece.
class Block {
 public:
  Block(const ChainWork& work, Range items, Range lines, Range columns)
      : work_(work), items_(items), lines_(lines), columns_(columns) {}

  /// `bits` has a word for each element of an item, in which the first item has bit `first_bit`.
  void run(float* scratch, const uint32_t* bits, int64_t first_bit) const {
    const View held{scratch, lines_.size() * columns_.size(), columns_.size()};
    // A step reads x where the last one has left it, and writes it where the next would store it.
    View x = view_of(work_.steps[0]);
    for (int index = 1; index < work_.n_steps; ++index) {
      const ChainStep& step = work_.steps[index];
      const bool is_stored = step.kind != StepKind::kStore && index + 1 < work_.n_steps &&
                             work_.steps[index + 1].kind == StepKind::kStore;
      if (is_stored) ++index;
      const View to =
          work_.steps[index].kind == StepKind::kStore ? view_of(work_.steps[index]) : held;
      if (step.kind == StepKind::kMask) {
        mask(step, x, to, bits, first_bit);
      } else {
        take_step(step, x, to);
      }
      x = to;
    }
  }

 private:
  struct View {
    float* first;
    int64_t item_stride, line_stride;
    int64_t n_sharing = 1;  ///< Items that have one place, of which the block starts at ...
    int64_t phase = 0;      ///< ... this one.

    float* item(int64_t index) const {
      return first + (n_sharing == 1 ? index : (phase + index) / n_sharing) * item_stride;
    }
  };

  View view_of(const ChainStep& step) const {
    const int64_t n_sharing = step.is_shared ? work_.n_samples : 1;
    const int64_t phase = items_.begin % n_sharing;
    float* first = static_cast<float*>(step.data) + items_.begin / n_sharing * step.item_stride +
                   lines_.begin * step.line_stride + columns_.begin * step.column_stride;
    if (phase + items_.size() <= n_sharing) return {first, 0, step.line_stride};
    return {first, step.item_stride, step.line_stride, n_sharing, phase};
  }

  bool is_dense(const View& view) const {
    return lines_.size() == 1 || view.line_stride == columns_.size();
  }

  /// Calls `visit(from, to, other, n, item)` for each line, or if it `joins` for as many at once as
  /// lie end to end within an item. It works on copies, which the stores can't alias.
  template <typename Visit>
  HWY_INLINE void each_line(const View from, const View to, const View other, bool joins,
                            const Visit visit) const {
    joins = joins && is_dense(from) && is_dense(to) && is_dense(other);
    const int64_t n_items = items_.size();
    const int64_t n_lines = joins ? 1 : lines_.size();
    const int64_t n = columns_.size() * (joins ? lines_.size() : 1);
    for (int64_t item = 0; item < n_items; ++item) {
      const float* source = from.item(item);
      float* target = to.item(item);
      const float* operand = other.item(item);
      for (int64_t line = 0; line < n_lines; ++line) {
        visit(source + line * from.line_stride, target + line * to.line_stride,
              operand + line * other.line_stride, n, item);
      }
    }
  }

  void mask(const ChainStep& step, const View& from, const View& to, const uint32_t* bits,
            int64_t first_bit) const {
    const hn::RebindToUnsigned<Floats> words;
    const X scale = VectorMath::of(step.a);
    const X kept = VectorMath::of(step.b);
    const X dropped = VectorMath::of(step.c);
    // The words are loaded like the numbers that they go with.
    const View masks{reinterpret_cast<float*>(const_cast<uint32_t*>(bits)), 0, columns_.size()};
    each_line(from, to, masks, true,
              [=](const float* source, float* target, const float* own, int64_t n, int64_t item) {
                const auto bit = hn::Set(words, 1U << (first_bit + item));
                map_line(source, target, n, [&](X x, auto load) {
                  const auto keeps =
                      hn::RebindMask(kFloats, hn::TestBit(hn::BitCast(words, load(own)), bit));
                  return hn::MulAdd(x, hn::IfThenElseZero(keeps, scale),
                                    hn::IfThenElse(keeps, kept, dropped));
                });
              });
  }

  static constexpr int64_t kShortLine = 15;
  static constexpr int64_t kPatternLines = 16;

  /// For an operand that is the same for each line. Repeated, it fills whole vectors.
  template <typename Function>
  HWY_INLINE void combine_short_lines(const View& other, const View& from, const View& to,
                                      const Function& function) const {
    std::array<float, kShortLine * kPatternLines> pattern;  // NOLINT(*-member-init)
    const int64_t width = columns_.size();
    const int64_t n = width * lines_.size();
    for (int64_t item = 0; item < items_.size(); ++item) {
      for (int64_t line = 0; line < kPatternLines; ++line)
        map_line(other.item(item), &pattern[line * width], width, [](X x, auto) { return x; });
      for (int64_t i = 0; i < n; i += width * kPatternLines) {
        map_line(from.item(item) + i, to.item(item) + i, std::min(width * kPatternLines, n - i),
                 [&](X x, auto load) { return function(x, load(pattern.data())); });
      }
    }
  }

  template <typename Function>
  HWY_INLINE void combine(const ChainStep& step, const View& from, const View& to,
                          const Function& function) const {
    const bool has_columns = step.column_stride != 0;
    if (has_columns && step.line_stride == 0 && columns_.size() <= kShortLine &&
        lines_.size() >= 2 * kPatternLines && is_dense(from) && is_dense(to))
      return combine_short_lines(view_of(step), from, to, function);
    each_line(from, to, view_of(step), has_columns,
              [=](const float* source, float* target, const float* other, int64_t n, int64_t) {
                if (has_columns)
                  return map_line(source, target, n,
                                  [&](X x, auto load) { return function(x, load(other)); });
                const X y = VectorMath::of(*other);
                map_line(source, target, n, [&](X x, auto) { return function(x, y); });
              });
  }

  void take_step(const ChainStep& step, const View& from, const View& to) const {
    const auto map = [&](const auto& function) {
      each_line(from, to, to, true,
                [=](const float* source, float* target, const float*, int64_t n, int64_t) {
                  map_line(source, target, n, [&](X x, auto) { return function(x); });
                });
    };
    if (step.kind == StepKind::kStore) {
      map([](X x) { return x; });
    } else if (step.kind == StepKind::kAdd) {
      const X factor = VectorMath::of(step.a);
      combine(step, from, to, [=](X x, X y) { return hn::MulAdd(y, factor, x); });
    } else if (step.kind == StepKind::kMultiply) {
      combine(step, from, to, [](X x, X y) { return x * y; });
    } else if (step.kind == StepKind::kDivide) {
      combine(step, from, to, [](X x, X y) { return x / y; });
    } else if (takes_lines(step.kind)) {
      each_line(from, to, to, false,
                [=](const float* source, float* target, const float*, int64_t n, int64_t) {
                  normalise(step, source, target, n);
                });
    } else {
      apply_function<VectorMath>(step, map);
    }
  }

  const ChainWork& work_;
  Range items_, lines_, columns_;
};

}  // namespace

void chain_pieces(const ChainWork& work, const Draw* draw, const Drop& drop, Range pieces) {
  constexpr int64_t kRoom = ChainPieces::kBlockElements + kVectorSlack;
  HWY_ALIGN std::array<float, kRoom> scratch;
  HWY_ALIGN std::array<uint64_t, kRoom> ids;
  HWY_ALIGN std::array<uint32_t, kRoom> bits;
  const ChainPieces cut(work, draw);
  int64_t ids_position = -1;
  for (int64_t piece = pieces.begin; piece < pieces.end; ++piece) {
    const int64_t n_places = cut.n_across * cut.n_down;
    const int64_t group = piece / n_places;
    const Range items = Range{0, work.n_items}.piece(group, cut.n_items);
    const Range lines = Range{0, work.n_lines}.piece(piece % n_places / cut.n_across, cut.n_lines);
    const Range columns = Range{0, work.n_columns}.piece(piece % cut.n_across, cut.n_columns);
    if (draw == nullptr) {
      Block(work, items, lines, columns).run(scratch.data(), nullptr, 0);
      continue;
    }
    const int64_t n = lines.size() * columns.size();
    const int64_t position =
        group / draw->n_rows * draw->n_inner + lines.begin * work.n_columns + columns.begin;
    if (std::exchange(ids_position, position) != position) {
      fill_ids(draw->ids, position, n, ids.data());
      std::fill_n(ids.data() + n, kVectorSlack, 0);
    }
    for (Range word = next_word(*draw, draw->first_sample); !word.empty();
         word = next_word(*draw, word.end)) {
      draw_bits(draw->key, drop, draw->row_id(group % draw->n_rows), word, ids.data(), n,
                bits.data());
      const Range all = word.from(draw->first_sample - items.begin);
      const int64_t n_at_once = ChainPieces::kBlockElements / n;
      for (int64_t block = 0; block * n_at_once < all.size(); ++block) {
        Block(work, all.piece(block, n_at_once), lines, columns)
            .run(scratch.data(), bits.data(), block * n_at_once);
      }
    }
  }
}

void map_values(const ChainStep& step, float* values, int64_t n) {
  apply_function<VectorMath>(step, [=](const auto& function) {
    map_line(values, values, n, [function](X x, auto) { return function(x); });
  });
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(chain_pieces);
HWY_EXPORT(map_values);

int64_t n_chain_pieces(const ChainWork& work, const Draw* draw) {
  const ChainPieces cut(work, draw);
  return cut.n_groups * cut.n_down * cut.n_across;
}

void chain_vector(const ChainWork& work, const Draw* draw, const Drop& drop, Range pieces) {
  HWY_DYNAMIC_DISPATCH(chain_pieces)(work, draw, drop, pieces);
}

void apply_step(const ChainStep& step, float* values, int64_t n) {
  HWY_DYNAMIC_DISPATCH(map_values)(step, values, n);
}

}  // namespace dropcast
#endif
