// Scores of groups of rows, from which the metrics' errors follow.

#pragma once

#include "tasks/task.h"

namespace dropcast {

/// NaN if `metrics` lacks that one, or if it is no single number.
double number_in(const Json& metrics, const std::string& name);

/// The metrics of the set with each of `n_groups` equal groups of its rows left out, for a
/// jackknife. Sets of one size have the same groups.
std::vector<Json> score_without_groups(const Task& task, const SetArrays& set, int64_t n_groups);

/// Half the width of a 95% interval for a mean with that error, which comes from `n` numbers.
double interval_reach(double standard_error, size_t n);

/// For each metric, half the width of its 95% interval over the choice of rows: as "sampled", and
/// if the plain pass is scored, as "plain" and for their "difference".
Json metric_intervals(const Task& task, const SetArrays& main);

}  // namespace dropcast
