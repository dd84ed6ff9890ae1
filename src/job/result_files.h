#pragma once

#include <set>

#include "job/compiled_model.h"
#include "job/feed.h"

namespace dropcast {

/// The files that a job will write, known before it samples. With `--keep`, an array that only the
/// metrics need is written too, and goes when they are done.
class ResultFiles {
 public:
  /// Refuses a name in `--keep` that is no result of this job. The first `n_done` rows of the sets
  /// are written already.
  ResultFiles(const CompiledModel& model, const Feed& feed, int64_t n_done);

  /// Whether the array is written at all. The name has its set's prefix.
  bool writes(const std::string& array) const { return written_.contains(array); }
  /// Whether the file stays in the results.
  bool keeps(const std::string& file) const { return !passing_.contains(file); }
  /// Those that may stay.
  const std::vector<std::filesystem::path>& names() const { return names_; }
  /// Without values. Unless it is empty, these are stored as they come, since not all of the arrays
  /// that they come from are.
  const Columns& stored_columns() const { return columns_; }

  /// "writing about 3.2 GB", for the rows that are left.
  std::string size_text() const;
  /// Refuses a disk that has less room than that.
  void check_room() const;

 private:
  void add_set(const CompiledModel& model, const Arrays& example, const SetInfo& set,
               double n_left);
  void add_samples(const CompiledModel& model, const SetInfo& set, double n_left);
  void add_last_files(const CompiledModel& model, const Arrays& example, double n_rows);
  void add(const std::string& name, double n_bytes, bool is_asked_for, bool is_needed);
  /// Adds it to what `--keep` may name, and says whether it is to be kept.
  bool is_named(const std::string& name);

  const Settings& settings_;
  bool is_open_ended_;
  std::vector<std::string> choices_;
  std::set<std::string> written_;
  std::set<std::string> passing_;
  std::vector<std::filesystem::path> names_;
  Columns columns_;
  double kept_bytes_ = 0;
  double passing_bytes_ = 0;
};

/// Refuses a name in `--keep` that is none of those.
void check_keep(const Settings& settings, const std::vector<std::string>& choices);

/// "3.2 GB".
std::string bytes_text(double n_bytes);
/// Refuses if the output's disk has less room. `doing` says what needs it, as "writing 3 GB".
void check_disk(const Settings& settings, double n_bytes, const std::string& doing);

/// What is to be done with those rows of that set.
RowSource source_for(const CompiledModel& model, const Feed& feed, size_t set, Range rows);

/// Whether a set has an array of that name, of those that `make_arrays` gives.
bool is_of_set(const std::string& array, const SetInfo& set);

/// Whether such an array has an axis of tokens, and so comes in parts where rows do.
bool is_by_token(const std::string& array);

/// The columns of those rows, from their arrays.
Columns columns_from(const Task& task, const Arrays& arrays, const SetInfo& set);

}  // namespace dropcast
