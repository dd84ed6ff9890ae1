#include "job/first_rows.h"

#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {
namespace {

Batch first_on_device(const Member& member, const Batch& rows, int64_t n_most) {
  return rows.map([&](const at::Tensor& tensor) {
    return take_rows(tensor, {0, std::min(n_most, tensor.size(0))}).to(member.sampling.device);
  });
}

}  // namespace

// A plan that fails here has failed where the file's graph has run.
std::string audit_first_rows(const Member& member, const Batch& rows, const Precision& precision) {
  const Plan& plan = member.plan;
  const Batch first = first_on_device(member, rows, plan.parts.divides_rows() ? 1 : 2);
  const int64_t n_rows = first.row_ids.size(0);
  const Range drawn{0, std::min<int64_t>(member.sampling.tiling.tile_samples, 2)};
  const auto tap = std::make_shared<Tap>(Tap{drawn.end - 1, std::vector<Tensors>(n_rows)});
  SamplerOptions options = member.sampling;
  options.tiling.replayed_items = 0;
  Sampler sampler(plan, *member.part_task, options);
  try {
    sampler.run_sampled({sampler.run_shared(first.inputs), first.row_ids, first.labels,
                         member.lengths_of(first), at::arange(n_rows), tap},
                        drawn);
  } catch (const InputError& error) {
    if (plan.rewrites == Rewrites::kNone) throw;
    return error.what();
  }
  if (sampler.has_overflowed()) return precision.overflow();
  return member.make_auditor().check(
      {to_device(first.inputs, at::kCPU), first.row_ids.cpu(), join_rows(tap->outputs)},
      tap->sample);
}

Rounding gauge_first_rows(const Member& member, const Batch& rows, int64_t n_samples) {
  const Batch first = first_on_device(member, rows, INT64_MAX);
  Rounding rounding;
  for (int64_t row = 0; row < first.row_ids.size(0); ++row) {
    rounding.merge(member.make_gauge(n_samples).measure(take_rows(first.inputs, {row, row + 1}),
                                                        take_rows(first.row_ids, {row, row + 1})));
  }
  return rounding;
}

bool replays_first_rows(const Member& member, const Batch& rows) {
  const Batch first = first_on_device(member, rows, INT64_MAX);
  return can_replay(member.plan, *member.part_task, first.inputs, first.labels,
                    member.make_auditor().tolerance());
}

}  // namespace dropcast
