#pragma once

#include "cluster/grid.h"
#include "support/tensors.h"

namespace dropcast {

/// Some samples of one member, for all windows of a case.
struct Turn {
  int64_t member = 0;
  Range samples;  ///< None for the plain pass.
  /// The ranks that divide the windows, in rising order. The first of them blends.
  std::vector<int> team;

  int64_t n_samples() const { return std::max<int64_t>(samples.size(), 1); }
};

/// Turns that are taken at the same time, so no rank is in two.
using Round = std::vector<Turn>;

/// Each rank's share of the samples, up to `n_at_once` in a turn. `is_done` is for those of all
/// members, end to end.
std::vector<Round> plan_rounds(const Grid& grid, int64_t n_at_once,
                               const std::vector<bool>& is_done);
/// Each member's plain pass.
std::vector<Round> plan_plain_rounds(const Grid& grid);

}  // namespace dropcast
