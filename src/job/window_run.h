#pragma once

#include "job/member_run.h"
#include "job/rounds.h"

namespace dropcast {

/// What one member does with windows on one rank. Nothing here is collective.
class WindowRun {
 public:
  /// `n_windows` is about how many the job has, to space the audit. All references must outlive
  /// this.
  WindowRun(const CompiledModel& model, const Member& member, const at::Tensor& example,
            int64_t n_windows, Notes& notes);
  WindowRun(const WindowRun&) = delete;
  WindowRun& operator=(const WindowRun&) = delete;
  ~WindowRun();

  /// The outputs, as float32 [windows, samples, values]. `positions` count the job's windows.
  at::Tensor draw(const Turn& turn, const Batch& windows, Range positions);
  /// What the audit has found, or nothing.
  const std::string& fault() const { return fault_; }

 private:
  void judge_rounding(const Turn& turn, const Batch& windows, Range positions,
                      const at::Tensor& outputs);

  const CompiledModel& model_;
  const Member& member_;
  Notes& notes_;
  Sampler sampler_;
  Auditor auditor_;
  AuditTrail trail_;
  AuditSchedule gauged_;
  /// Windows, once for each turn, and the example that planning has checked.
  int64_t n_drawn_ = 1;
  std::string fault_;
};

}  // namespace dropcast
