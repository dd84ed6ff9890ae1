#pragma once

#include <filesystem>
#include <optional>

#include "tasks/task.h"

namespace dropcast {

/// The results of a finished run that had labels.
class StoredRun {
 public:
  explicit StoredRun(std::filesystem::path folder);

  const Json& summary() const { return summary_; }
  int64_t n_rows() const { return summary_.at("rows"); }
  /// NaN if it lacks that one.
  double metric(const std::string& name) const;
  /// The same for runs on the same rows of the same input, with the same labels.
  std::string rows_key() const;
  /// The metric with each of some equal groups of rows left out, for a jackknife. Runs on the same
  /// rows have the same groups. Empty if the arrays are not there, or if the metric is not over
  /// rows.
  std::vector<double> metric_without_groups(const std::string& name) const;

 private:
  std::vector<Json> score_without_groups() const;

  std::filesystem::path folder_;
  Json summary_;
  mutable std::optional<std::vector<Json>> without_groups_;
};

}  // namespace dropcast
