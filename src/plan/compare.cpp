#include "plan/compare.h"

#include <ATen/CPUGeneratorImpl.h>

#include "plan/site.h"

namespace dropcast {
namespace {

// The changes only shrink values, so that ids stay in range and signs stay as they are.
at::Tensor vary_floats(const at::Tensor& rows, const at::Tensor& shrink) {
  const at::Tensor is_blank = (rows.reshape({rows.size(0), -1}) == 0).all(1);
  return (rows * shrink)
      .index_put_({is_blank}, (1 - shrink).index({is_blank}).to(at::result_type(rows, shrink)));
}

at::Tensor vary_integers(const at::Tensor& rows, const at::Tensor& shrink) {
  at::Tensor numbers = rows.to(at::kDouble);
  if (numbers.max().item<double>() > 1) return (numbers * shrink).ceil();
  // Flags, such as an attention mask: each row gets another amount of padding.
  for (int64_t row = 0; rows.dim() > 1 && rows.size(-1) > 3 && row < rows.size(0); ++row) {
    numbers[row].narrow(-1, rows.size(-1) - row % 3, row % 3).zero_();
  }
  return numbers;
}

}  // namespace

Tensors make_probe_rows(const Tensors& examples, int64_t n_rows) {
  const at::Generator generator = at::detail::createCPUGenerator(1);
  Tensors result;
  for (const at::Tensor& example : examples) {
    at::Tensor rows = example.cpu().index_select(0, at::arange(n_rows) % example.size(0));
    const at::Tensor shrink = 1 - at::rand(rows.sizes(), generator) / 2;
    if (rows.numel() > 0) {
      rows = at::isIntegralType(rows.scalar_type(), true) ? vary_integers(rows, shrink)
                                                          : vary_floats(rows, shrink);
    }
    result.push_back(rows.to(example.options()));
  }
  return result;
}

bool agree(const at::Tensor& a, const at::Tensor& b) {
  if (a.sizes() != b.sizes() || a.scalar_type() != b.scalar_type()) return false;
  if (a.equal(b)) return true;
  if (at::isIntegralType(a.scalar_type(), true)) return false;
  const double tolerance = a.element_size() > 2 ? 1e-3 : 3e-2;
  // Masks use huge numbers, which say nothing about the scale of the others.
  const at::Tensor sizes = b.abs().to(at::kFloat);
  const auto scale = at::where(sizes < 1e30, sizes, 0).mean().item<double>();
  return at::allclose(a, b, tolerance, tolerance * scale, /*equal_nan=*/true);
}

std::optional<int64_t> find_row_axis(const at::Tensor& small, int64_t n_small,
                                     const at::Tensor& large, int64_t n_large) {
  if (small.dim() != large.dim()) return std::nullopt;
  std::optional<int64_t> found;
  for (int64_t axis = 0; axis < small.dim(); ++axis) {
    if (small.size(axis) == large.size(axis)) continue;
    if (found || small.size(axis) % n_small != 0 ||
        small.size(axis) / n_small * n_large != large.size(axis)) {
      return std::nullopt;
    }
    found = axis;
  }
  return found;
}

at::Tensor RowPick::from(const at::Tensor& large, RowLayout layout) const {
  return layout.from_rows(
      layout.to_rows(large, n_large).index_select(0, positions.to(large.device())));
}

std::vector<RowLayout> RowPick::find_layouts(const at::Tensor& small,
                                             const at::Tensor& large) const {
  std::vector<RowLayout> layouts;
  const auto axis = find_row_axis(small, positions.numel(), large, n_large);
  const int64_t n_per_row = axis ? large.size(*axis) / n_large : 0;
  for (int64_t before = 1; before <= n_per_row; ++before) {
    if (n_per_row % before == 0 && agree(small, from(large, {*axis, before}))) {
      layouts.push_back({*axis, before});
    }
  }
  return layouts;
}

void RowPick::align(const at::Tensor& small, const at::Tensor& large, RowLayout layout) const {
  if (small.is_floating_point() && small.is_non_overlapping_and_dense()) {
    small.copy_(from(large, layout));
  }
}

bool shapes_by_content(const Node& node, const Frame& frame) {
  if (node.is_any({"argwhere", "nonzero_numpy", "unique", "_pack_padded_sequence"}) ||
      (node.is("where") && node.args.size() == 1)) {
    return true;
  }
  if (!node.op->handle || !node.op->handle->hasTag(at::Tag::dynamic_output_shape)) return false;
  if (node.is("one_hot")) return node.arg("num_classes").number() == -1;
  if (!node.is("index")) return true;
  return std::ranges::any_of(node.arg("indices").items, [&](const Operand& index) {
    return index.is_value() && frame[index.value].toTensor().element_size() == 1;
  });
}

std::vector<ValueId> content_inputs(const Node& node) {
  const std::string& name = node.op->name;
  const Site* site = site_of(node);
  if (name.ends_with("_like") || name.starts_with("new_") || name.starts_with("sym_") ||
      (site != nullptr && !site->is_dropout())) {
    return {};
  }
  std::vector<ValueId> values = node.inputs();
  if (node.is_any({"type_as", "expand_as", "reshape_as"})) values.pop_back();
  if (node.is("copy")) values.erase(values.begin());
  return values;
}

}  // namespace dropcast
