#include "job/member_run.h"

#include "support/errors.h"

namespace dropcast {
namespace {

AuditSchedule with_steps_apart(AuditSchedule schedule, int64_t steps_apart) {
  schedule.steps_apart = steps_apart;
  return schedule;
}

}  // namespace

AuditSchedule schedule_member(const CompiledModel& model, const Member& member,
                              const SetInfo& set) {
  // With a tolerance, only the first block is certain to be drawn.
  const auto certain = [&](Range share) {
    return member.stopping.tolerance ? share.piece(0, member.stopping.block) : share;
  };
  const Grid& grid = model.grid;
  const std::vector<Placement>& placements = model.cluster.placements();
  const auto last_holder = static_cast<int>(grid.holders(member.index).end - 1);
  const AuditedWork work{set.n_rows,
                         model.batch_rows() * grid.n_row_groups,
                         certain(grid.samples(last_holder, member.index)).size(),
                         member.sampling.tiling.divides_shared ? grid.group_size : 1,
                         std::ranges::max(placements, {}, &Placement::n_threads).n_threads,
                         least_gpu_bytes(placements) > 0};
  AuditSchedule schedule =
      schedule_audit(*member.analysis, member.plan, work, certain(member.samples));
  schedule.is_open_ended = set.is_open_ended();
  return schedule;
}

SamplerOptions noting_shrinking(const CompiledModel& model, const Member& member, Notes& notes) {
  SamplerOptions options = member.sampling;
  options.on_shrinking = [&model, &notes](const Tiling& tiling) {
    notes.shrunk = tiling;
    if (model.settings.quiet) return;
    Console().say(fmt::format(
        "{} is out of memory, and goes on with the same masks in tiles of {} rows x {} samples, "
        "and the shared part in {} rows",
        model.world().name(model.world().rank()), std::min(tiling.tile_rows, tiling.batch_rows),
        tiling.tile_samples, std::min(tiling.shared_rows, tiling.batch_rows)));
  };
  return options;
}

MemberRun::MemberRun(const CompiledModel& model, const Member& member, const RowSource& source,
                     int64_t steps_apart, Notes& notes)
    : model_(model),
      member_(member),
      source_(source),
      notes_(notes),
      sampler_(member.plan, *member.part_task, noting_shrinking(model, member, notes)),
      auditor_(member.make_auditor()),
      trail_(with_steps_apart(schedule_member(model, member, source.info()), steps_apart)),
      gauged_(schedule_rounding(*member.analysis, source.info().n_rows, model.settings.samples,
                                !model.cluster.device().is_cpu())) {
  gauged_.is_open_ended = source.info().is_open_ended();
}

void MemberRun::close() {
  notes_.n_replayed_tiles += sampler_.n_replayed_tiles();
  notes_.audited.merge(auditor_.totals());
}

void MemberRun::find_failing_row(const Arrival& arrival) {
  const Batch& batch = arrival.batch;
  for (int64_t row = 0; row < batch.row_ids.size(0) && model_.cluster.device().is_cpu(); ++row) {
    const Batch one = Batch::of(take_rows(batch.tensors(), {row, row + 1}));
    try {
      sampler_.run_sampled({sampler_.run_shared(one.inputs), one.row_ids, one.labels,
                            take_rows(arrival.lengths, {row, row + 1})},
                           {0, 1});
    } catch (const InputError& error) {
      refuse("on row {}, {}", one.row_ids.item<int64_t>(), error.what());
    }
  }
}

MemberRun::Arrival MemberRun::receive(int64_t step, Range positions, const Batch& batch) {
  if (positions.empty()) return {};
  Arrival arrival{member_.own_view(batch)};
  const Tensors& inputs = arrival.batch.inputs;
  arrival.lengths = member_.lengths_of(arrival.batch);
  if (model_.settings.no_audit) return arrival;
  const auto timed = notes_.times.measure(Phase::kAudit);
  arrival.audited = trail_.choose(step, positions, inputs, arrival.lengths);
  return arrival;
}

// The member's ranks take turns at the rows on which it is measured.
std::string MemberRun::judge_rounding(Range positions, const Batch& batch, Share& share) {
  const auto timed = notes_.times.measure(Phase::kAudit);
  // Rounding can make a NaN without any overflow, as under a root.
  if (sampler_.has_overflowed() || (model_.settings.precision == "auto" && !is_finite(share)))
    return model_.precision.overflow();
  const Range holders = model_.grid.holders(member_.index);
  const int64_t n_done = source_.info().is_main() ? source_.feed.examples.row_ids.numel() : 0;
  for (const int64_t position : gauged_.pick(positions)) {
    const int64_t turn = holders.begin + position / gauged_.stride % holders.size();
    if (position < n_done || share.rows.part > 0 || turn != model_.group.ranks.rank()) continue;
    const Range row = Range{position, position + 1}.from(positions.begin);
    notes_.rounding.merge(
        member_.make_gauge(model_.settings.samples)
            .measure(take_rows(batch.inputs, row), take_rows(batch.row_ids, row)));
  }
  return model_.precision.judge(notes_.rounding);
}

bool MemberRun::is_finite(Share& share) const {
  const at::Tensor sampled =
      member_.stopping.tolerance ? share.tally.estimate().mean : share.tally.samples().values;
  return std::ranges::all_of(std::array{sampled, share.plain.values}, [](const at::Tensor& x) {
    return !x.defined() || std::isfinite(x.sum().item<double>());
  });
}

void MemberRun::hold_audited_rows(const Arrival& arrival) {
  const auto timed = notes_.times.measure(Phase::kAudit);
  trail_.hold(arrival.audited, arrival.batch.inputs, arrival.batch.row_ids);
}

std::string MemberRun::check_held_rows() {
  const auto timed = notes_.times.measure(Phase::kAudit);
  return trail_.check(auditor_);
}

}  // namespace dropcast
