#pragma once

#include <deque>

#include "cases/sums.h"
#include "job/window_run.h"

namespace dropcast {

/// One case, as every rank has it.
struct SharedCase {
  at::Tensor image;  ///< On the device.
  uint32_t key = 0;
  int64_t slab_axis = 0;
  Windows windows;
  int64_t first_position = 0;  ///< Of its windows, among the job's.
};

/// Takes cases through a model, window by window. All calls are collective.
class Sweeper {
 public:
  /// `example` is one window, as the model takes it. `model` and `notes` must outlive this.
  Sweeper(const CompiledModel& model, at::Tensor example, int64_t n_windows, Notes& notes);

  const Pixels& pixels() const { return pixels_; }
  /// The samples of a turn. They are blended side by side, so memory limits them.
  int64_t samples_at_once(const Windows& windows) const;

  /// Rank 0 writes what the round has drawn to `after`, added to `before` unless that is null. It
  /// gets each sample's row of `volumes`. An error ends the processes, unless there is only one.
  Outcome sweep(const SharedCase& one, const Round& round, const SumFile* before,
                const SumFile* after, const at::Tensor& volumes,
                const std::atomic<bool>& wants_to_stop);

 private:
  class Walk;

  int64_t windows_at_once(const Round& round) const;

  const CompiledModel& model_;
  at::Tensor example_;
  Notes& notes_;
  Pixels pixels_;
  std::deque<WindowRun> runs_;
};

}  // namespace dropcast
