#pragma once

#include "tasks/task.h"

namespace dropcast {

using MakeTask = std::unique_ptr<Task>(const TaskSettings&, const Analysis&);

/// For `--task NAME`, a file defines `make_NAME`.
#define DROPCAST_TASKS(X) \
  X(raw) X(classification) X(regression) X(segmentation) X(qa) X(tagging) X(likelihood)

#define DROPCAST_DECLARE_TASK(name) MakeTask make_##name;
DROPCAST_TASKS(DROPCAST_DECLARE_TASK)

/// In place of the segmentation of rows.
std::unique_ptr<Task> make_cases(const Settings& settings, const Analysis& model);
/// What that reads of each labelled case: `ClassScores::totals` and `Overlap::record`.
inline const std::string kCaseTotals = kColumnPrefix + "totals";
inline const std::string kCaseOverlap = kColumnPrefix + "overlap";

/// For a model with `added_outputs`.
std::unique_ptr<Task> make_augmented(std::unique_ptr<Task> inner, const Analysis& model,
                                     bool saves_samples);

/// Appends `name`, or `name_0`, `name_1`, ..., unless a row has too many values for a table.
inline void add_value_columns(Columns& columns, const std::string& name, const at::Tensor& rows) {
  constexpr int64_t kMostValues = 32;
  const at::Tensor flat = rows.reshape({rows.size(0), -1});
  for (int64_t i = 0; i < flat.size(1) && flat.size(1) <= kMostValues; ++i) {
    columns.push_back(
        {flat.size(1) == 1 ? name : name + "_" + std::to_string(i), flat.select(1, i)});
  }
}

}  // namespace dropcast
