#pragma once

#include "support/range.h"

namespace dropcast {

/// The ranks, as row groups by sample groups. The ranks of a row group are neighbours, take the
/// same rows and divide the samples. The first of them leads it.
struct Grid {
  int n_row_groups = 1;
  int group_size = 1;
  int64_t n_samples = 1;    ///< Of each member.
  int64_t sample_unit = 1;  ///< Shares are made of blocks of this many samples.
  int n_members = 1;        ///< A group divides the samples of all, end to end.

  /// As few row groups as leave every rank a unit of samples, or one for each rank if
  /// `splits_rows`.
  static Grid of(int n_ranks, int64_t n_samples, bool splits_rows, int64_t sample_unit = 1,
                 int n_members = 1) {
    const int64_t n_units = n_members * ceil_div(n_samples, sample_unit);
    int size = splits_rows ? 1 : static_cast<int>(std::min<int64_t>(n_ranks, n_units));
    while (n_ranks % size != 0) --size;
    return {n_ranks / size, size, n_samples, sample_unit, n_members};
  }

  int row_group(int rank) const { return rank / group_size; }
  int leader(int row_group) const { return row_group * group_size; }

  /// The members that a rank runs.
  Range members(int rank) const {
    return {units(rank).begin / n_member_units(), ceil_div(units(rank).end, n_member_units())};
  }
  /// The most that any rank runs.
  int64_t most_members() const {
    int64_t most = 0;
    for (int rank = 0; rank < group_size; ++rank) most = std::max(most, members(rank).size());
    return most;
  }
  /// The rank's samples of a member, which are none unless it runs that.
  Range samples(int rank, int64_t member) const {
    const Range own = units(rank).from(member * n_member_units()).overlap({0, n_member_units()});
    if (own.empty()) return {};
    return {own.begin * sample_unit, std::min(own.end * sample_unit, n_samples)};
  }
  /// The ranks of a group that run a member.
  Range holders(int64_t member) const {
    Range ranks{group_size, 0};
    for (int rank = 0; rank < group_size; ++rank) {
      if (!samples(rank, member).empty()) ranks = {std::min<int64_t>(ranks.begin, rank), rank + 1};
    }
    return ranks;
  }
  /// The most samples of that member that a rank has.
  int64_t largest_share(int64_t member) const {
    int64_t most = 0;
    for (int rank = 0; rank < group_size; ++rank)
      most = std::max(most, samples(rank, member).size());
    return most;
  }

  /// The row groups take turns with the batches, so that each step extends a finished prefix.
  Range batch(Range rows, int64_t batch_rows, int64_t step, int row_group) const {
    return rows.piece(step * n_row_groups + row_group, batch_rows);
  }
  int64_t n_steps(Range rows, int64_t batch_rows) const {
    return ceil_div(rows.size(), batch_rows * n_row_groups);
  }

 private:
  int64_t n_member_units() const { return ceil_div(n_samples, sample_unit); }
  Range units(int rank) const {
    return Range{0, n_members * n_member_units()}.share(rank % group_size, group_size);
  }
};

}  // namespace dropcast
