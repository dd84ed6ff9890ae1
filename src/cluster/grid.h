#pragma once

#include "support/range.h"

namespace dropcast {

/// The ranks, as row groups by sample groups. The ranks of a row group are neighbours, take the
/// same rows and divide the samples. The first of them leads it.
struct Grid {
  int n_row_groups = 1;
  int group_size = 1;

  int64_t sample_unit = 1;  ///< Shares are made of blocks of this many samples.

  /// As few row groups as leave every rank a unit of samples, or one for each rank if
  /// `splits_rows`.
  static Grid of(int n_ranks, int64_t n_samples, bool splits_rows, int64_t sample_unit = 1) {
    int size = splits_rows
                   ? 1
                   : static_cast<int>(std::min<int64_t>(n_ranks, ceil_div(n_samples, sample_unit)));
    while (n_ranks % size != 0) --size;
    return {n_ranks / size, size, sample_unit};
  }

  int row_group(int rank) const { return rank / group_size; }
  int leader(int row_group) const { return row_group * group_size; }
  Range samples(int rank, int64_t n_samples) const {
    const Range units =
        Range{0, ceil_div(n_samples, sample_unit)}.share(rank % group_size, group_size);
    return {units.begin * sample_unit, std::min(units.end * sample_unit, n_samples)};
  }

  /// The row groups take turns with the batches, so that each step extends a finished prefix.
  Range batch(Range rows, int64_t batch_rows, int64_t step, int row_group) const {
    return rows.piece(step * n_row_groups + row_group, batch_rows);
  }
  int64_t n_steps(Range rows, int64_t batch_rows) const {
    return ceil_div(rows.size(), batch_rows * n_row_groups);
  }
};

}  // namespace dropcast
