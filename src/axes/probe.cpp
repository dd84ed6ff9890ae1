#include "axes/probe.h"

#include <ATen/CPUGeneratorImpl.h>

#include <algorithm>

#include "model/edit.h"
#include "model/frame.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Numbers from 0 to 1 that are all distinct, or for integers, which may be indices, zeros and
/// ones.
at::Tensor make_up(const Shape& shape, at::ScalarType dtype, const at::Generator& generator) {
  const int64_t n = c10::multiply_integers(shape);
  const at::Tensor order = at::randperm(n, generator).view(shape);
  if (at::isIntegralType(dtype, true)) return (order % 2).to(dtype);
  return ((order + 1).to(at::kDouble) / static_cast<double>(n + 1)).to(dtype);
}

class Prober {
 public:
  Prober(const Graph& graph, const Node& node, int64_t n_rows, at::Device device)
      : program_(graph_of(graph, node)), device_(device) {
    const at::Generator generator = at::detail::createCPUGenerator(1);
    for (const ValueId value : node.inputs()) {
      const Type& type = types_.emplace_back(graph.types[value]);
      const at::Tensor weight = weight_of(graph, Operand::of(value));
      const Shape shape = type.rows ? with_rows(n_rows, type.shape) : type.shape;
      pool_.push_back(weight.defined() ? weight : make_up(shape, type.dtype, generator).to(device));
    }
  }

  Tensors run(Range rows) const {
    Tensors inputs = pool_;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (types_[i].rows)
        inputs[i] = types_[i].rows->from_rows(take_rows(pool_[i], rows)).contiguous();
    }
    return program_.run(inputs, {device_, rows.size()});
  }

 private:
  Program program_;
  at::Device device_;
  std::vector<Type> types_;
  Tensors pool_;  ///< For an input with rows, [rows, ...].
};

}  // namespace

bool agree(const at::Tensor& a, const at::Tensor& b, double tolerance) {
  if (a.sizes() != b.sizes() || a.scalar_type() != b.scalar_type()) return false;
  if (a.is_same(b) || a.equal(b)) return true;
  if (at::isIntegralType(a.scalar_type(), true)) return false;
  if (a.element_size() == 2) tolerance = 5e-2;
  return at::allclose(a, b, tolerance, tolerance * typical_size(b), /*equal_nan=*/true);
}

std::vector<Layout> possible_layouts(const Shape& shape, int64_t axis, int64_t n_rows) {
  std::vector<Layout> layouts;
  const int64_t n_per_row = shape[axis] % n_rows == 0 ? shape[axis] / n_rows : 0;
  for (int64_t before = 1; before <= n_per_row; ++before) {
    if (n_per_row % before == 0) layouts.push_back({axis, before});
  }
  return layouts;
}

std::vector<Layout> find_layouts(const at::Tensor& joint, const Tensors& rows, double tolerance) {
  std::vector<Layout> layouts;
  const at::Tensor expected = at::stack(rows);
  for (int64_t axis = 0; axis < joint.dim(); ++axis) {
    for (const Layout layout : possible_layouts(joint.sizes().vec(), axis, std::ssize(rows))) {
      const at::Tensor actual = layout.to_rows(joint, std::ssize(rows));
      // A `squeeze()` takes the axis of a single row away too.
      if (actual.squeeze().sizes() == expected.squeeze().sizes() &&
          agree(actual.squeeze(), expected.squeeze(), tolerance))
        layouts.push_back(layout);
    }
  }
  return layouts;
}

Probe probe(const Graph& graph, const Node& node, int64_t n_rows, at::Device device) {
  const int64_t n_most = std::max<int64_t>(n_rows, 2) + 1;
  const Prober prober(graph, node, n_most, device);
  std::vector<Tensors> alone;
  Probe result;
  try {
    for (int64_t row = 0; row < n_most; ++row) alone.push_back(prober.run({row, row + 1}));
    const Tensors fewer = prober.run({0, n_most - 1});
    const Tensors all = prober.run({0, n_most});
    for (size_t i = 0; i < all.size(); ++i) {
      if (!all[i].defined() || all[i].dim() != alone[0][i].dim()) return {};
      const Tensors rows = collect(alone, [i](const Tensors& results) { return results[i]; });
      const std::vector<Layout> layouts = find_layouts(all[i], rows);
      // A result that does not grow with the rows may have the batch size in a constant.
      if (layouts.empty()) return {{}, all[i].numel() == n_most * rows[0].numel()};
      if (layouts.size() > 1 || find_layouts(fewer[i], {rows.begin(), rows.end() - 1}) != layouts)
        return {};
      result.layouts.push_back(layouts[0]);
    }
  } catch (const InputError&) {
    return {};
  }
  return result;
}

}  // namespace dropcast
