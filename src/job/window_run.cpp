#include "job/window_run.h"

namespace dropcast {
namespace {

/// A window comes again for each few samples.
AuditSchedule schedule_windows(const CompiledModel& model, const Member& member,
                               int64_t n_windows) {
  AuditSchedule schedule = schedule_member(model, member, {"", n_windows});
  schedule.stride *= ceil_div(member.samples.size(), kBlockSamples);
  schedule.steps_apart = 1;
  return schedule;
}

}  // namespace

WindowRun::WindowRun(const CompiledModel& model, const Member& member, const at::Tensor& example,
                     int64_t n_windows, Notes& notes)
    : model_(model),
      member_(member),
      notes_(notes),
      sampler_(member.plan, *member.task, noting_shrinking(model, member, notes)),
      auditor_(member.make_auditor()),
      trail_(schedule_windows(model, member, n_windows)),
      gauged_(schedule_rounding(*member.analysis, n_windows, model.settings.samples,
                                !model.cluster.device().is_cpu())) {
  trail_.start_after({example});
}

WindowRun::~WindowRun() {
  notes_.n_replayed_tiles += sampler_.n_replayed_tiles();
  notes_.audited.merge(auditor_.totals());
}

at::Tensor WindowRun::draw(const Turn& turn, const Batch& windows, Range positions) {
  const bool is_plain = turn.samples.empty();
  const at::Tensor lengths = member_.lengths_of(windows);
  AuditTrail::Choice audited;
  if (!is_plain && !model_.settings.no_audit) {
    trail_.narrow_to(turn.samples);
    audited =
        trail_.choose(n_drawn_, {n_drawn_, n_drawn_ + positions.size()}, windows.inputs, lengths);
    n_drawn_ += positions.size();
  }
  at::Tensor outputs = at::empty({positions.size(), turn.n_samples(), count_saved(*member_.task)},
                                 at::device(model_.cluster.device()).dtype(at::kFloat));
  {
    const auto timed = notes_.times.measure(Phase::kCompute);
    const SharedRows rows{sampler_.run_shared(windows.inputs),
                          windows.row_ids,
                          {},
                          lengths,
                          audited.slots,
                          audited.tap};
    if (is_plain) {
      sampler_.run_plain(rows, outputs);
    } else {
      sampler_.run_sampled(rows, turn.samples, outputs);
    }
  }
  const auto timed = notes_.times.measure(Phase::kAudit);
  if (!is_float32(model_.precision.arithmetic()) && fault_.empty())
    judge_rounding(turn, windows, positions, outputs);
  if (audited.tap && fault_.empty()) {
    trail_.hold(audited, windows.inputs, windows.row_ids);
    fault_ = trail_.check(auditor_);
  }
  return outputs;
}

// Just one rank has a window's first sample, so each is measured once.
void WindowRun::judge_rounding(const Turn& turn, const Batch& windows, Range positions,
                               const at::Tensor& outputs) {
  if (sampler_.has_overflowed() ||
      (model_.settings.precision == "auto" && !outputs.isfinite().all().item<bool>())) {
    fault_ = model_.precision.overflow();
    return;
  }
  if (turn.samples.begin > 0 || turn.samples.empty()) return;
  for (const int64_t position : gauged_.pick(positions)) {
    const Range row = Range{position, position + 1}.from(positions.begin);
    notes_.rounding.merge(
        member_.make_gauge(model_.settings.samples)
            .measure(take_rows(windows.inputs, row), take_rows(windows.row_ids, row)));
  }
  fault_ = model_.precision.judge(notes_.rounding);
}

}  // namespace dropcast
