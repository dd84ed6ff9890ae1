#pragma once

#include <future>

#include "job/setup.h"
#include "results/progress.h"
#include "support/worker.h"

namespace dropcast {

/// The arrays to store for a batch, on the host. Refuses an output that is not finite, naming its
/// row. `plain` is empty unless the plain pass is scored.
Arrays finish_rows(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Moments& plain);

/// Rank 0's writing: finished rows in order, checkpoints and progress, on a thread of its own.
class Recorder {
 public:
  Recorder(const Setup& setup, PhaseTimes& times);

  ArrayStore& store() const { return store_; }

  /// Returns once the rows before these are written.
  void write(Range positions, Arrays arrays);
  /// `values` is [rows, samples, n]. Returns when they are written.
  void write_samples(Range positions, Range samples, const at::Tensor& values);
  /// Checkpoints if it is time to. Only here, so that a resumed run has the same batches.
  void end_step();
  /// Makes no row count as done, in the checkpoint too. Their arrays will be written over.
  void start_again();
  /// Waits for the writes, and checkpoints.
  void close();

 private:
  void enqueue(std::function<void()> job);
  void write_set(const SetSpan& span, Range positions, const Arrays& arrays);
  void checkpoint();

  const Setup& setup_;
  PhaseTimes& times_;
  ArrayStore& store_;
  Progress progress_;
  int64_t n_done_;
  Stopwatch since_checkpoint_;
  std::deque<std::future<void>> pending_;
  Workers helpers_;  ///< They write the large arrays of a GPU's batch side by side.
  Workers writer_{1};
};

}  // namespace dropcast
