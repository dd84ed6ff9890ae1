#include "kernels/chain.h"

#include <ATen/Parallel.h>
#include <ATen/TensorUtils.h>

#include <cfloat>
#include <numeric>

namespace dropcast {
namespace {

bool is_split(Format format) {
  return format == Format::kSplitBFloat || format == Format::kSplitTf32;
}

/// One run of a chain, whose value it sees as [items, lines, columns].
class ChainRun {
 public:
  ChainRun(Chain chain, const Tile& tile)
      : chain_(std::move(chain)), tile_(tile), shape_(chain_.steps[0].operand.sizes().vec()) {
    if (chain_.steps[0].is_shared) shape_[0] *= tile.n_samples;
    // Dropout that is off leaves x as it is.
    if (!tile.row_ids.defined() || tile.is_plain)
      std::erase_if(chain_.steps, [](const auto& step) { return step.kind == StepKind::kMask; });
    choose_order();
  }

  Tensors run() {
    const bool is_empty = c10::multiply_integers(shape_) == 0;
    if (!is_empty) choose_lines();
    is_first_spare_ = !chain_.steps[0].is_shared && is_only_reference(chain_.steps[0].operand);
    for (Chain::Step& step : chain_.steps) {
      if (step.kind == StepKind::kStore) step.operand = results_.emplace_back(new_result(step));
      if (!is_empty) work_.steps[work_.n_steps++] = describe(step);
    }
    if (!is_empty) launch();
    return std::move(results_);
  }

 private:
  int64_t rank() const { return std::ssize(shape_); }

  void choose_order() {
    const auto& rows = chain_.stream.layout;
    order_.resize(rank());
    std::iota(order_.begin(), order_.end(), 0);
    if (chain_.axis) {
      std::rotate(order_.begin() + *chain_.axis, order_.begin() + *chain_.axis + 1, order_.end());
    } else if (!rows || rows->axis == 0) {
      order_ = memory_order(chain_.steps[0].operand);
    }
  }

  /// The operand's strides for [items, lines, columns], if it has any.
  std::optional<at::DimVector> strides_of(const Chain::Step& step) const {
    const at::Tensor& operand = step.operand;
    const int64_t n_sharing = step.is_shared ? tile_.n_samples : 1;
    at::DimVector sizes;
    at::DimVector strides;
    for (const int64_t axis : order_) {
      const int64_t own = axis + operand.dim() - rank();
      sizes.push_back(shape_[axis] / (axis == 0 ? n_sharing : 1));
      const bool is_broadcast = own < 0 || operand.size(own) == 1;
      TORCH_CHECK(is_broadcast || operand.size(own) == sizes.back(), "operands don't broadcast");
      strides.push_back(is_broadcast ? 0 : operand.stride(own));
    }
    auto result = at::detail::computeStride(
        sizes, strides, at::DimVector{work_.n_items / n_sharing, work_.n_lines, work_.n_columns});
    if (!result) return result;
    if (work_.n_columns == 1) (*result)[2] = 1;
    // The CPU's vectors take only neighbours, and only an operand may be one number for a line.
    const bool is_readable =
        (*result)[2] == 1 || ((*result)[2] == 0 && step.kind != StepKind::kLoad);
    return is_readable || !operand.is_cpu() ? result : std::nullopt;
  }

  bool has_operands_in_place() const {
    return std::ranges::all_of(chain_.steps, [&](const Chain::Step& step) {
      return !step.operand.defined() || strides_of(step);
    });
  }

  void set_columns(int64_t n_columns) {
    work_.n_columns = n_columns;
    work_.n_lines = c10::multiply_integers(shape_) / work_.n_items / n_columns;
  }

  /// Takes as many of the last `sizes` for a line as the operands allow, but at most `n_most`.
  bool choose_columns(Shape sizes, size_t n_most) {
    std::erase(sizes, 1);
    if (sizes.empty()) sizes = {1};
    for (size_t n = std::min(n_most, sizes.size()); n > 0; --n) {
      set_columns(c10::multiply_integers(sizes.end() - static_cast<int64_t>(n), sizes.end()));
      if (has_operands_in_place()) return true;
    }
    return false;
  }

  void choose_lines() {
    const auto has = [&](auto test) { return std::ranges::any_of(chain_.steps, test); };
    const bool masks = has([](const Chain::Step& step) { return step.kind == StepKind::kMask; });
    work_.n_samples = tile_.n_samples;
    work_.takes_lines = has([](const Chain::Step& step) { return takes_lines(step.kind); });
    const bool has_given_lines =
        work_.takes_lines || has([](const Chain::Step& step) { return is_split(step.format); });
    Shape sizes = collect(order_, [&](int64_t axis) { return shape_[axis]; });
    // Where nothing needs to know the rows, a line may run across them.
    if (!masks && !has_given_lines && !has(&Chain::Step::is_shared) &&
        c10::multiply_integers(sizes) <= kMostIndex / 2 && choose_columns(sizes, sizes.size()))
      return;
    if (const auto& rows = chain_.stream.layout) {
      const int64_t n_on_axis = rows->before * tile_.batch_size();
      work_.n_items = c10::multiply_integers(sizes.begin(), sizes.begin() + rows->axis) * n_on_axis;
      sizes.erase(sizes.begin(), sizes.begin() + rows->axis);
      sizes[0] /= n_on_axis;
    }
    if (has_given_lines) return set_columns(sizes.back());
    // A GPU's bits need a line to be a single axis.
    choose_columns(sizes, masks && !tile_.device.is_cpu() ? 1 : sizes.size());
  }

  at::Tensor new_result(const Chain::Step& step) {
    const at::Tensor& first = chain_.steps[0].operand;
    if (is_first_spare_ && !is_split(step.format) && first.dtype() == dtype_of(step.format) &&
        first.permute(order_).is_contiguous()) {
      is_first_spare_ = false;
      return first;
    }
    Shape shape = shape_;
    if (is_split(step.format)) shape[order_.back()] *= 3;
    return at::empty_permuted(shape, order_, first.options().dtype(dtype_of(step.format)));
  }

  ChainStep describe_mask() {
    const Drop& drop = chain_.drop;
    ChainStep step{StepKind::kMask};
    step.a = static_cast<float>(drop.scale);
    step.b = static_cast<float>(drop.kept);
    step.c = static_cast<float>(drop.dropped);
    draw_ = describe_draw(chain_.stream, tile_, shape_, order_, false);
    if (tile_.device.is_cpu()) return step;
    step.line_stride = ceil_div(work_.n_columns, kVector);
    bits_ = draw_mask_bits(*draw_, drop, work_.n_columns, step.line_stride, tile_.device);
    step.data = bits_.data_ptr();
    step.item_stride = bits_.size(1);
    return step;
  }

  at::DimVector place(Chain::Step& step) const {
    if (step.kind == StepKind::kStore) {
      const int64_t width = work_.n_columns * (is_split(step.format) ? 3 : 1);
      return {work_.n_lines * width, width, 1};
    }
    if (const auto strides = strides_of(step)) return *strides;
    Shape shape = shape_;
    if (step.is_shared) shape[0] /= tile_.n_samples;
    step.operand = at::empty_permuted(shape, order_, step.operand.options()).copy_(step.operand);
    return {work_.n_lines * work_.n_columns, work_.n_columns, 1};
  }

  ChainStep describe(Chain::Step& given) {
    if (given.kind == StepKind::kMask) return describe_mask();
    ChainStep step{given.kind, given.format, given.is_shared, false, given.a, given.b, given.c};
    if (!given.operand.defined()) return step;
    if (given.kind == StepKind::kLoad) step.a = 1;
    if (given.kind != StepKind::kStore) step.format = format_of(given.operand.scalar_type());
    const at::DimVector strides = place(given);
    step.data = given.operand.data_ptr();
    step.item_stride = strides[0];
    step.line_stride = work_.n_lines == 1 ? 0 : strides[1];
    step.column_stride = strides[2];
    const int64_t n_item_bytes = given.operand.element_size();
    const int64_t parts = is_split(step.format) ? work_.n_columns : 0;
    step.is_aligned =
        step.column_stride == 1 && (reinterpret_cast<intptr_t>(step.data) |
                                    (step.item_stride | step.line_stride | parts) * n_item_bytes) %
                                           16 ==
                                       0;
    constexpr float kLargestHalf = 65504;
    if (given.is_watched && tile_.overflow.defined())
      step.limit = step.format == Format::kHalf ? kLargestHalf : FLT_MAX;
    return step;
  }

  void launch() {
    if (!tile_.device.is_cpu()) {
      // Smaller tiles are the remedy for this too.
      TORCH_CHECK_WITH(OutOfMemoryError,
                       work_.n_items * work_.n_lines * ceil_div(work_.n_columns, kVector) <
                           kMostIndex - (1 << 20),
                       "a tile has too many elements");
      if (tile_.overflow.defined()) work_.overflow = tile_.overflow.data_ptr<int32_t>();
      return chain_on_gpu(work_);
    }
    constexpr int64_t kElementsPerThread = 1 << 16;
    const Draw* draw = draw_ ? &*draw_ : nullptr;
    const int64_t n_pieces = n_chain_pieces(work_, draw);
    at::parallel_for(
        0, n_pieces, ceil_div(kElementsPerThread * n_pieces, c10::multiply_integers(shape_)),
        [&](int64_t begin, int64_t end) { chain_vector(work_, draw, chain_.drop, {begin, end}); });
  }

  Chain chain_;
  const Tile& tile_;
  Shape shape_;
  Shape order_;  ///< Of the axes in the results' memory.
  bool is_first_spare_ = false;
  ChainWork work_;
  std::optional<Draw> draw_;
  at::Tensor bits_;
  Tensors results_;
};

}  // namespace

Tensors run_chain(Chain chain, const Tile& tile) { return ChainRun(std::move(chain), tile).run(); }

Format format_of(at::ScalarType dtype) {
  if (dtype == at::kHalf) return Format::kHalf;
  if (dtype == at::kBFloat16) return Format::kBFloat;
  TORCH_CHECK(dtype == at::kFloat, "no kernel takes ", dtype_text(dtype));
  return Format::kFloat;
}

at::ScalarType dtype_of(Format format) {
  if (format == Format::kHalf) return at::kHalf;
  return format == Format::kBFloat || format == Format::kSplitBFloat ? at::kBFloat16 : at::kFloat;
}

at::Tensor split_weight(const at::Tensor& weight, int64_t axis, Format format) {
  const auto high_of = [&](const at::Tensor& x) {
    if (format == Format::kSplitBFloat) return x.to(at::kBFloat16).to(at::kFloat);
    return x.contiguous().view(at::kInt).add(0x1000).bitwise_and(~0x1FFF).view(at::kFloat);
  };
  const at::Tensor high = high_of(weight);
  return at::cat({high, high_of(weight - high), high}, axis).to(dtype_of(format));
}

}  // namespace dropcast
