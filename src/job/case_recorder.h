#pragma once

#include "cases/maps.h"
#include "job/identity.h"
#include "job/sweep.h"
#include "results/progress.h"
#include "support/worker.h"

namespace dropcast {

/// What has been drawn of the case in hand. All ranks know which samples, and rank 0 the rest.
struct CaseProgress {
  std::vector<bool> is_done;
  CaseSums sums;
};

/// The output folder of a job on cases, on rank 0. It finishes one case on a thread of its own
/// while the next is sampled. All that it is given must outlive it.
class CaseRecorder {
 public:
  /// Refuses if other files are in the way of those of the cases, which are like `first`.
  CaseRecorder(Folder& folder, const Identity& identity, const Settings& settings,
               const Inputs& inputs, const Case& first, const Pixels& pixels, int64_t n_done,
               const Console& console, PhaseTimes& times);

  ArrayStore& store() const { return store_; }
  int64_t n_done() const { return n_done_; }
  /// Whether the file stays in the results.
  bool keeps(const std::string& file) const;

  /// Refuses a case that the disk has no room for.
  void check_room(const Case& one, bool has_plain_pass) const;
  /// A file for the case's sums. `stage` tells it from the others of that case.
  std::shared_ptr<SumFile> open_sums(const SharedCase& one, const std::string& stage) const;
  /// Takes up the next case where `checkpoint` has left it.
  void resume(const SharedCase& one, const Json& checkpoint, CaseSums& sums);
  void write(Case one, CaseSums sums);
  /// Waits for that.
  void flush();

  bool is_time_to_save() const {
    return since_checkpoint_.seconds() >= settings_.checkpoint_every_s;
  }
  /// Checkpoints, with `state` and with what has been drawn of the next case.
  void save(const Json& state, const CaseProgress& next);
  /// Makes no case count as done. Their files will be written over.
  void start_again();

 private:
  Folder& folder_;
  const Identity& identity_;
  const Settings& settings_;
  Pixels pixels_;
  int64_t n_cases_;
  int64_t n_done_;  ///< With the one that is being written.
  const Console& console_;
  PhaseTimes& times_;
  ArrayStore& store_;
  Progress progress_;
  Stopwatch since_checkpoint_;
  std::shared_ptr<SumFile> checkpointed_;
  std::future<void> writing_;
  Workers writer_{1};
};

}  // namespace dropcast
