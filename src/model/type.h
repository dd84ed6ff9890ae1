#pragma once

#include <optional>
#include <string>
#include <vector>

#include "model/layout.h"

namespace dropcast {

/// What a value is. `specialise` gives the dtype and the shape, `lift_rows` the rows, and
/// `trim_padding` the lengths. Every later pass keeps them true.
struct Type {
  /// Undefined for a number, for a tensor that an op leaves out, and in a graph as a file has it.
  at::ScalarType dtype = at::ScalarType::Undefined;
  /// For a value with rows, in a batch of one. For one with lengths, at the full length.
  Shape shape;
  std::optional<Layout> rows;
  std::vector<Layout> lengths;  ///< In the order of their axes, so that equal types compare so.

  static Type of(const at::Tensor& tensor) {
    return tensor.defined() ? Type{tensor.scalar_type(), tensor.sizes().vec()} : Type{};
  }

  bool operator==(const Type&) const = default;
  bool is_tensor() const { return dtype != at::ScalarType::Undefined; }
  int64_t rank() const { return std::ssize(shape); }
  int64_t numel() const { return is_tensor() ? c10::multiply_integers(shape) : 0; }
  int64_t n_bytes() const {
    return is_tensor() ? numel() * static_cast<int64_t>(c10::elementSize(dtype)) : 0;
  }
  /// Whether axis 0 is the rows and nothing else.
  bool has_rows_first() const { return rows == Layout{} && shape[0] == 1; }
  const Layout* length_on(int64_t axis) const {
    const auto found = std::ranges::find(lengths, axis, &Layout::axis);
    return found == lengths.end() ? nullptr : &*found;
  }

  void add_length(Layout length) {
    lengths.insert(std::ranges::upper_bound(lengths, length.axis, {}, &Layout::axis), length);
  }

  Type with_shape(Shape other) const { return {dtype, std::move(other)}; }
  Type with_dtype(at::ScalarType other) const { return {other, shape, rows, lengths}; }
  /// What users see of one row: without the axis of the rows, if that is nothing else.
  Shape row_shape() const {
    Shape sizes = shape;
    if (sizes[rows->axis] == 1) sizes.erase(sizes.begin() + rows->axis);
    return sizes;
  }
  /// The type in a batch of one, given this one for `n_rows` rows that lie in `layout`.
  Type for_one_of(int64_t n_rows, Layout layout) const {
    Type type = *this;
    // A single row's number has no axis to hold them.
    if (type.shape.empty()) type.shape = {n_rows};
    type.shape[layout.axis] /= n_rows;
    type.rows = layout;
    return type;
  }
  /// The shape in a batch of `n_rows`.
  Shape shape_for(int64_t n_rows) const {
    Shape sizes = shape;
    if (rows) sizes[rows->axis] *= n_rows;
    return sizes;
  }
};

}  // namespace dropcast
