#pragma once

#include "job/steps.h"

namespace dropcast {

struct RunTimes {
  double start_up_s = 0;
  double steps_s = 0;
  PhaseTimes phases;
};

/// What runs without a fast kernel on a GPU, each with the reason.
std::vector<std::string> list_plain_paths(const Setup& setup);

/// Collective. One entry for each rank: where it ran and its time by phase.
Json describe_ranks(const Setup& setup, const Outcome& outcome, const PhaseTimes& times);
/// On rank 0, once every row is stored: works out the metrics, writes the files for people, and
/// publishes the results. Returns the summary.
Json publish_results(const Setup& setup, const Recorder& recorder, const Json& ranks,
                     const RunTimes& times);

/// A few lines for the end of a run.
std::string closing_text(const Json& summary);

}  // namespace dropcast
