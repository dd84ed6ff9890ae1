#pragma once

#include <atomic>

#include "job/recorder.h"
#include "job/setup.h"

namespace dropcast {

/// How the steps went on one rank.
struct Outcome {
  bool is_complete = false;      ///< False if they stopped early, on request.
  std::optional<Tiling> shrunk;  ///< The sizes in the end, if memory ran out.
  int64_t n_replayed_tiles = 0;
  AuditTotals audited;
  Rounding rounding;
  /// What the audit has found, on any rank. The steps then have stopped, and no row can be trusted.
  std::string mismatch;
  /// The message for an image that this rank could not read. The steps have stopped before it.
  std::string bad_image;
};

/// Collective. Takes the remaining rows through the job's four steps, until `wants_to_stop` is set
/// on some rank. `recorder` is rank 0's, and null elsewhere.
Outcome run_steps(const Setup& setup, Recorder* recorder, const std::atomic<bool>& wants_to_stop,
                  PhaseTimes& times);

}  // namespace dropcast
