#pragma once

#include "tasks/task.h"

namespace dropcast {

/// [samples, rows, values]: those of the first rows, for the metrics against the number of samples.
inline const std::string kTracedSamples = kColumnPrefix + "samples";

/// Everything that the summary says about the predictions. It reads the stored arrays alone, so
/// neither the rank count nor a resume can change it.
Json score_results(const Task& task, const SetArrays& main, int64_t n_members);

/// Adds what `Task::score` gives for the plain pass.
void add_plain_scores(const Json& scores, Json& summary);

/// The task's columns, then those that any task may have.
Columns read_columns(const Task& task, const SetArrays& set, Range rows);

/// The metrics of each member of an ensemble, on its own.
std::vector<Json> score_members(const Task& task, const SetArrays& main);

}  // namespace dropcast
