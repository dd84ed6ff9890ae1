#pragma once

#include "tasks/task.h"

namespace dropcast {

/// Everything that the summary says about the predictions. It reads the stored arrays alone, so
/// neither the rank count nor a resume can change it.
Json evaluate(const Task& task, const SetArrays& main);

/// The task's columns, then the standard error.
Columns read_columns(const Task& task, const SetArrays& set, Range rows);

/// The positions of the `n` least certain rows by that score, the least certain first.
Shape find_most_uncertain(const Task& task, const SetArrays& set, const std::string& score,
                          int64_t n);

}  // namespace dropcast
