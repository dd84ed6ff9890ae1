#include "plan/alone.h"

#include <algorithm>

#include "axes/probe.h"
#include "model/frame.h"

namespace dropcast {
namespace {

/// Rows that differ from one another, as the examples may not. Integers stay, as ids must.
at::Tensor vary_rows(const at::Tensor& rows) {
  if (!rows.is_floating_point()) return rows;
  const at::Tensor pattern =
      at::arange(rows.numel(), rows.options().dtype(at::kFloat)).sin().abs() / 8;
  return rows + pattern.view(rows.sizes()).to(rows.scalar_type());
}

/// Each of `results` is for one row, or if `are_filled`, for a whole batch of it.
std::optional<Layout> find_layout(const at::Tensor& joint, const Tensors& results,
                                  bool are_filled) {
  const auto has_same_shape = [&](const at::Tensor& result) {
    return result.sizes() == (are_filled ? joint : results[0]).sizes();
  };
  if (!std::ranges::all_of(results, has_same_shape)) return std::nullopt;
  if (!are_filled) {
    const std::vector<Layout> layouts = find_layouts(joint, results, kWholeModel);
    return layouts.empty() ? std::nullopt : std::optional(layouts[0]);
  }
  const int64_t n_rows = std::ssize(results);
  for (int64_t axis = 0; axis < joint.dim(); ++axis) {
    for (const Layout layout : possible_layouts(joint.sizes().vec(), axis, n_rows)) {
      const auto first_copy = [&](const at::Tensor& result) {
        return layout.to_rows(result, n_rows)[0];
      };
      if (agree(layout.to_rows(joint, n_rows), at::stack(collect(results, first_copy)),
                kWholeModel))
        return layout;
    }
  }
  return std::nullopt;
}

}  // namespace

std::optional<std::vector<Layout>> compare_with_rows_alone(const Reading& several,
                                                           const Reading& alone) {
  const Tensors rows = collect(several.rows, vary_rows);
  const auto run = [](const Reading& reading, const Tensors& given) {
    return Program(reading.plain)
        .run(clone(pad_rows(given, reading.n_rows())), {given[0].device(), reading.n_rows()});
  };
  const Tensors joint = run(several, rows);
  std::vector<Tensors> by_row;
  by_row.reserve(several.n_rows());
  for (int64_t row = 0; row < several.n_rows(); ++row)
    by_row.push_back(run(alone, take_rows(rows, {row, row + 1})));
  std::vector<Layout> layouts;
  for (size_t i = 0; i < joint.size(); ++i) {
    const auto layout =
        find_layout(joint[i], collect(by_row, [i](const Tensors& outputs) { return outputs[i]; }),
                    alone.n_rows() > 1);
    if (!layout) return std::nullopt;
    layouts.push_back(*layout);
  }
  return layouts;
}

}  // namespace dropcast
