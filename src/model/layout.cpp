#include "model/layout.h"

namespace dropcast {

at::Tensor Layout::to_rows(const at::Tensor& value, int64_t n_rows) const {
  const int64_t after = value.size(axis) / before / n_rows;
  return value.unflatten(axis, {before, n_rows, after})
      .movedim(axis + 1, 0)
      .flatten(axis + 1, axis + 2);
}

at::Tensor Layout::from_rows(const at::Tensor& rows) const {
  return rows.unflatten(axis + 1, {before, rows.size(axis + 1) / before})
      .movedim(0, axis + 1)
      .flatten(axis, axis + 2);
}

}  // namespace dropcast
