#pragma once

#include <future>

#include "job/result_files.h"
#include "results/progress.h"
#include "support/worker.h"

namespace dropcast {

/// The arrays for a batch, or for one part of its rows, on the host. `plain` is empty unless the
/// plain pass is scored.
Arrays make_arrays(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Estimate& plain);
/// The same, but it refuses an output that is not finite, naming its row.
Arrays finish_rows(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Moments& plain);

/// Rank 0's writing: finished rows in order, checkpoints and progress, on a thread of its own.
class Recorder {
 public:
  /// Refuses a folder that has no room for the results, or other files under their names.
  Recorder(const Setup& setup, PhaseTimes& times);

  const ResultFiles& files() const { return files_; }
  ArrayStore& store() const { return store_; }

  /// Returns once the rows before these are written.
  void write(Range positions, int64_t part, Arrays arrays);
  /// `values` is [rows, samples, n]. Returns when they are written.
  void write_samples(Range positions, int64_t part, Range samples, const at::Tensor& values);
  /// Checkpoints if it is time to. Only here, so that a resumed run has the same batches.
  void end_step();
  /// Makes no row count as done, in the checkpoint too. Their arrays will be written over.
  void start_again();
  /// Waits for the writes, and checkpoints.
  void close();

 private:
  void enqueue(std::function<void()> job);
  /// `rows` count from the set's first.
  void write_set(const SetSpan& span, Range rows, int64_t part, Arrays arrays);
  void write_array(const std::string& name, int64_t n_rows, int64_t first_row, Range tokens,
                   const at::Tensor& values);
  /// What a row has of an array that is not by token, with this part.
  at::Tensor add_part(const std::string& name, int64_t first_row, int64_t part,
                      const at::Tensor& values);
  void checkpoint();

  const Setup& setup_;
  PhaseTimes& times_;
  ResultFiles files_;
  ArrayStore& store_;
  Progress progress_;
  int64_t n_done_;
  Stopwatch since_checkpoint_;
  std::map<std::pair<std::string, int64_t>, at::Tensor> so_far_;  ///< For `add_part`.
  std::deque<std::future<void>> pending_;
  Workers helpers_;  ///< They write the large arrays of a GPU's batch side by side.
  Workers writer_{1};
};

}  // namespace dropcast
