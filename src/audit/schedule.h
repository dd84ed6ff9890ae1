#pragma once

#include "audit/auditor.h"

namespace dropcast {

/// Which rows are audited, and when. It depends on the job alone, so that the same command checks
/// the same rows.
struct AuditSchedule {
  int64_t stride = 1;       ///< One position in each run of this many.
  int64_t steps_apart = 1;  ///< The rows are held, and checked together this often.
  Range samples;            ///< Those that the rank draws for every row.
  int64_t n_parts = 1;
  /// Each power of two is chosen too, for a run that may end at any row.
  bool is_open_ended = false;

  /// The chosen positions among these.
  Shape pick(Range positions) const;
  /// All rows that are checked together have the same.
  int64_t sample_for(int64_t step) const;
  /// Likewise, one of the plan's parts.
  int64_t part_for(int64_t step) const;
};

struct AuditedWork {
  int64_t n_rows = 1;     ///< Of the whole job.
  int64_t step_rows = 1;  ///< Of all row groups together.
  int64_t n_samples = 1;  ///< The fewest that a rank draws for a row, ...
  int n_sharing = 1;      ///< ... and the ranks that divide its shared part.
  int n_threads = 1;
  bool is_on_gpu = false;
};

/// Spaces the rows so that the audit takes under 3% of a long run, on a cautious estimate of both.
AuditSchedule schedule_audit(const Analysis& model, const Plan& plan, const AuditedWork& work,
                             Range samples);

/// Likewise, the rows on which the rounding is measured. They are the same on any number of ranks.
AuditSchedule schedule_rounding(const Analysis& model, int64_t n_rows, int64_t n_samples,
                                bool is_on_gpu);

/// The rows of one rank's run that are to be audited, from their arrival to their check. One thread
/// at a time may call it.
class AuditTrail {
 public:
  explicit AuditTrail(AuditSchedule schedule) : schedule_(schedule) {}

  /// What a batch's tiles are to keep.
  struct Choice {
    at::Tensor slots;  ///< As in `SharedRows`, like `tap`. Both are empty if no row is chosen.
    std::shared_ptr<Tap> tap;
    int64_t part = 0;  ///< The one to tap.
    /// Each row with what it is the most extreme in so far, or else a key of its own.
    std::vector<std::pair<int64_t, int64_t>> keys;
  };

  /// Chooses the scheduled rows, and any that is the largest, the shortest or the longest so far.
  /// `lengths` may be undefined.
  Choice choose(int64_t step, Range positions, const Tensors& inputs, const at::Tensor& lengths);
  /// Holds the chosen rows, once their tiles have run, in place of those that they have outdone.
  void hold(const Choice& choice, const Tensors& inputs, const at::Tensor& row_ids);
  /// As `Auditor::check`, on all that is held, which it lets go.
  std::string check(Auditor& auditor);

  const AuditSchedule& schedule() const { return schedule_; }
  /// For rows that take long to check: these count as checked, and a row is only the largest if it
  /// is twice as large as any so far.
  void start_after(const Tensors& checked);
  /// The rows that follow get only these samples. Nothing may be held.
  void narrow_to(Range samples) { schedule_.samples = samples; }

 private:
  enum Extreme : int8_t { kLargest = -3, kShortest, kLongest };

  AuditSchedule schedule_;
  std::map<int64_t, double> records_;
  std::map<int64_t, Evidence> held_;
  int64_t held_sample_ = 0;
  double least_gain_ = 1;
};

}  // namespace dropcast
