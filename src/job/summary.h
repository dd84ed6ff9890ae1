#pragma once

#include "job/evaluate.h"
#include "job/identity.h"
#include "select/choice.h"

namespace dropcast {

struct RunTimes {
  double start_up_s = 0;
  double steps_s = 0;
  double selection_s = 0;
};

struct StoredRows {
  SetArrays main;
  std::function<bool(const std::string&)> keeps;  ///< Whether a file stays in the results.
  int64_t n_done = 0;                             ///< Of all sets.
};

/// A run whose rows are all stored, as rank 0 has it.
struct FinishedRun {
  const CompiledModel& model;
  const Feed& feed;
  const Identity& identity;
  const StoredRows& rows;
  Choice choice;
  const Json& ranks;
  const Rounding& rounding;
  const RunTimes& times;
  int64_t resumed_from = 0;
};

/// What a job says before it samples `n_rows`.
std::vector<std::string> opening_lines(const CompiledModel& model, int64_t n_rows, int64_t n_done);

/// Collective. Where each rank ran, and how it went.
Json describe_ranks(const CompiledModel& model, const Notes& notes);

/// Scores the stored arrays, writes the tables and the report, makes the results whole, and says
/// what they are.
void publish_results(const FinishedRun& run, Folder& folder, const Console& console,
                     bool is_scratch);

}  // namespace dropcast
