#pragma once

#include "job/evaluate.h"

namespace dropcast {

/// One member's statistics for one batch, on one rank.
struct Share {
  Tally tally;
  Moments plain;    ///< On its last rank, if the plain pass is scored.
  SharedRows rows;  ///< Kept until the device has done with them.
};

/// What one member does with one set's batches on one rank. Nothing here is collective.
class MemberRun {
 public:
  /// A batch, as this member takes it.
  struct Arrival {
    Batch batch;
    at::Tensor lengths;  ///< As in `SharedRows`.
    AuditTrail::Choice audited;
  };

  /// The audit checks its rows every `steps_apart` steps. All references must outlive this.
  MemberRun(const CompiledModel& model, const Member& member, const RowSource& source,
            int64_t steps_apart, Notes& notes);

  const Member& member() const { return member_; }
  Sampler& sampler() { return sampler_; }
  /// Names a row on which the model fails alone, if there is one.
  void find_failing_row(const Arrival& arrival);
  /// Adds what it has counted to the notes.
  void close();

  // These wait for the device, and are for one thread.
  Arrival receive(int64_t step, Range positions, const Batch& batch);
  /// What is wrong with the rounding so far, or nothing.
  std::string judge_rounding(Range positions, const Batch& batch, Share& share);
  /// Once the batch's tiles have run.
  void hold_audited_rows(const Arrival& arrival);
  /// What is wrong with them, or nothing.
  std::string check_held_rows();

 private:
  bool is_finite(Share& share) const;

  const CompiledModel& model_;
  const Member& member_;
  const RowSource& source_;
  Notes& notes_;
  Sampler sampler_;
  Auditor auditor_;
  AuditTrail trail_;
  AuditSchedule gauged_;
};

/// The member's, such that a lack of memory is said and noted.
SamplerOptions noting_shrinking(const CompiledModel& model, const Member& member, Notes& notes);

/// What suits one member. The ranks must then agree on its `steps_apart`.
AuditSchedule schedule_member(const CompiledModel& model, const Member& member, const SetInfo& set);

}  // namespace dropcast
