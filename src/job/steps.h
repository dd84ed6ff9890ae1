#pragma once

#include <atomic>

#include "job/recorder.h"
#include "job/setup.h"

namespace dropcast {

/// Collective. Takes the remaining rows through the job's four steps. Returns false if it stopped
/// early, because `wants_to_stop` was set on some rank. `recorder` is rank 0's, and null elsewhere.
bool run_steps(const Setup& setup, Recorder* recorder, const std::atomic<bool>& wants_to_stop,
               PhaseTimes& times);

}  // namespace dropcast
