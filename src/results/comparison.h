#pragma once

#include "results/stored_run.h"

namespace dropcast {

struct Method {
  std::string name;
  std::vector<StoredRun> runs;
};

/// A mean of some numbers. What can't be known is NaN.
struct Average {
  double mean = NAN;
  double standard_error = NAN;

  static Average of(const std::vector<double>& numbers);
};

/// One method's metric less another's, on the same rows, with its 95% interval.
struct Difference {
  std::string method;
  std::string other;
  std::string metric;
  double value = NAN;
  double reach = NAN;  ///< Of the interval, to each side.
  std::string over;    ///< What the interval's spread is taken over, as "5 splits".
};

/// Methods by metrics.
struct Comparison {
  /// Each of `operands` is NAME=DIR,DIR... Refuses runs of different tasks.
  explicit Comparison(const std::vector<std::string>& operands);

  static Average average(const Method& method, const std::string& metric);
  /// A curve of the summaries, in the mean over the runs.
  static std::vector<std::array<double, 2>> curve(const Method& method, const std::string& name);

  std::vector<Method> methods;
  std::vector<std::string> metrics;
  /// Of each method from each earlier one with which it shares rows.
  std::vector<Difference> differences;
};

}  // namespace dropcast
