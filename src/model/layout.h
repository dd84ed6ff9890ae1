#pragma once

#include "support/tensors.h"

namespace dropcast {

/// Where the rows are in a value: `axis` is [before, rows, after], flattened. The positions along a
/// sequence's length are located in the same way.
struct Layout {
  int64_t axis = 0;
  int64_t before = 1;
  bool operator==(const Layout&) const = default;

  /// The value as [rows, ...], where a row has the shape that it would have in a batch of one.
  at::Tensor to_rows(const at::Tensor& value, int64_t n_rows) const;
  /// The inverse of `to_rows`.
  at::Tensor from_rows(const at::Tensor& rows) const;
};

}  // namespace dropcast
