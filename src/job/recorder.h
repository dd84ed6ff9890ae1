#pragma once

#include <future>

#include "job/evaluate.h"
#include "job/identity.h"
#include "job/result_files.h"
#include "job/sample_files.h"
#include "results/progress.h"
#include "support/worker.h"

namespace dropcast {

/// The output folder as a sink: finished rows in order, checkpoints and progress, on a thread of
/// its own. All that it is given must outlive it, but a model only its `finish_set`.
class Recorder final : public Sink {
 public:
  /// `n_done` counts the rows of all sets, end to end. Refuses a folder that has no room for the
  /// results, or other files under their names.
  Recorder(Folder& folder, const Identity& identity, const CompiledModel& model, const Feed& feed,
           int64_t n_done, const Console& console, bool checkpoints, PhaseTimes& times);

  const ResultFiles& files() const { return files_; }
  ArrayStore& store() const { return store_; }
  /// Only between sets.
  int64_t n_done() const { return n_done_; }

  /// The rows that follow are of that set, which begins at that position.
  void begin_set(const CompiledModel& model, const RowSource& source, int64_t first_position);
  void write(Range rows, int64_t part, Arrays arrays) override;
  void write_samples(Range rows, int64_t part, Range samples, const at::Tensor& values) override;
  /// Checkpoints if it is time to. Only here, so that a resumed run has the same batches.
  void end_step() override;
  /// Waits for the writes.
  void finish_set(const Outcome& outcome);
  /// Makes no row count as done, in the checkpoint too. Their arrays will be written over.
  void start_again();
  /// Checkpoints, if the run can be resumed.
  void save();

 private:
  void enqueue(std::function<void()> job);
  void write_rows(Range rows, int64_t part, Arrays arrays);
  void write_array(const std::string& name, int64_t first_row, Range tokens,
                   const at::Tensor& values);
  /// What a row has of an array that is not by token, with this part.
  at::Tensor add_part(const std::string& name, int64_t first_row, int64_t part,
                      const at::Tensor& values, const at::Tensor& n_counted);

  Folder& folder_;
  const Identity& identity_;
  const Console& console_;
  PhaseTimes& times_;
  bool checkpoints_;
  int64_t n_rows_;
  ResultFiles files_;
  ArrayStore& store_;
  Progress progress_;
  int64_t n_done_;
  Json state_;  ///< What a checkpoint says of the model.
  const CompiledModel* model_ = nullptr;
  SetInfo set_;
  bool keeps_samples_ = false;
  int64_t n_traced_ = 0;
  int64_t first_position_ = 0;
  Stopwatch since_checkpoint_;
  std::map<std::pair<std::string, int64_t>, at::Tensor> so_far_;  ///< For `add_part`.
  std::deque<std::future<void>> pending_;
  Workers helpers_;  ///< They write the large arrays of a GPU's batch side by side.
  Workers writer_{1};
};

}  // namespace dropcast
