#pragma once

#include "tasks/task.h"

namespace dropcast {

/// One of a summary's metrics, beside the plain pass's. What is not known is NaN.
struct Contrast {
  Contrast(const Json& summary, std::string name);

  /// 1 if sampling is better beyond the interval of the difference, -1 if it is worse, and else 0.
  int verdict() const;

  std::string name;
  double sampled;
  double plain;
  // Half the widths of their 95% intervals.
  double sampled_reach;
  double plain_reach;
  double difference_reach;
  double target;  ///< Of a coverage.
};

/// One sentence, as plain text, on whether sampling helped and whether there was enough of it.
std::string verdict_sentence(const Json& summary);

}  // namespace dropcast
