#pragma once

#include <atomic>

#include "job/compiled_model.h"
#include "job/feed.h"
#include "job/sink.h"
#include "job/timer.h"

namespace dropcast {

/// What a rank has noted while sampling.
struct Notes {
  PhaseTimes times;
  std::optional<Tiling> shrunk;  ///< The sizes in the end, if memory ran out.
  int64_t n_replayed_tiles = 0;
  AuditTotals audited;
  Rounding rounding;
};

/// How the steps have ended. It is the same on all ranks.
struct Outcome {
  bool is_complete = false;
  int64_t end = 0;  ///< Of the set, even if that was open-ended.
  /// What the audit has found. No row can then be trusted.
  std::string mismatch;
  /// The message for a row that could not be read. The rows before its step are done.
  std::string bad_row;
};

/// Collective. Takes the rows through the job's four steps, until `wants_to_stop` is set on some
/// rank. `sink` is rank 0's, and null elsewhere. An error ends the processes, unless there is only
/// one.
Outcome evaluate(const CompiledModel& model, const RowSource& source, Sink* sink,
                 const std::atomic<bool>& wants_to_stop, Notes& notes);

}  // namespace dropcast
