#pragma once

#include "cluster/cluster.h"
#include "tasks/task.h"

namespace dropcast {

/// Rows that were chosen together, in order.
struct Choice {
  Shape positions;
  std::vector<double> gains;  ///< What each adds to the batch's mutual information.
};

/// Collective. Does what needs the stored samples of all rows: it stores `epig` if there is a
/// target set, and gives rank 0 BatchBALD's choice if that is asked for. `store` is rank 0's.
Choice choose_rows(const Cluster& cluster, const Settings& settings, ArrayStore* store);

/// The positions of the `n` least certain rows by one of their columns, the least certain first. Or
/// for power_bald, drawn in proportion to their mutual information, without replacement.
Shape rank_rows(const Task& task, const SetArrays& set, const std::string& score, int64_t n,
                uint64_t seed);

/// A number in (0, 1) that depends on nothing else, and is none of a site's.
double draw_for_choice(uint64_t seed, uint32_t purpose, uint32_t index);

}  // namespace dropcast
