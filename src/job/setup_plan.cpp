// The part of the set-up that is done again when the audit turns rewrites off.

#include "job/precision.h"
#include "job/setup.h"
#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {

void Setup::plan_with(Rewrites rewrites) {
  std::string mismatch;
  world.together([&] {
    if (settings.precision != "fp32" && !model.runs_alone.empty()) {
      refuse("--precision {} is not for this model, which runs as its file has it because of {}",
             settings.precision, model.runs_alone);
    }
    plan = {};
    // Every rank must choose the same rewrites, so all weigh them by the largest share.
    plan = make_plan(
        model, {rewrites, device, grid.samples(0, settings.samples).size(), task->ignores_padding(),
                product_dtype(settings.precision), settings.precision == "tf32"});
    choose_sizes();
    if (!settings.no_audit) mismatch = audit_first_rows();
  });
  mismatch = first_nonempty(world.all(), mismatch);
  if (!mismatch.empty()) return turn_rewrites_off(mismatch);
  world.together([&] {
    if (sampling.tiling.replayed_items == 0) return;
    const Batch first = examples.map([&](const at::Tensor& tensor) { return tensor.to(device); });
    if (!can_replay(plan, *task, first.inputs, first.labels, make_auditor().tolerance()))
      sampling.tiling.replayed_items = 0;
  });
}

void Setup::turn_rewrites_off(const std::string& mismatch) {
  const bool has_kernels = plan.rewrites == Rewrites::kAll;
  world.together([&] {
    if (plan.rewrites == Rewrites::kNone) {
      fail(
          "the audit has failed without any rewrite, so the results can't be trusted: {}. The "
          "model or the "
          "device does not give the same twice",
          mismatch);
    }
    if (!has_kernels && settings.precision != "fp32")
      refuse("--precision {} is too coarse for this model: {}. Use fp32", settings.precision,
             mismatch);
  });
  if (world.is_root()) {
    fmt::print(stderr,
               "dropcast: the audit has found a mismatch: {}. Starting again with {} rewrites off, "
               "which is slower. Please report it\n",
               mismatch, has_kernels ? "most" : "all");
  }
  mismatches.push_back(mismatch);
  rows.begin = 0;
  plan_with(has_kernels ? Rewrites::kBatching : Rewrites::kNone);
}

void Setup::choose_sizes() {
  Workload work;
  work.n_rows = ceil_div(rows.end, grid.n_row_groups);
  work.n_samples = grid.samples(0, settings.samples).size();
  for (const at::Tensor& input : examples.inputs) {
    work.input_row_bytes += static_cast<int64_t>(input[0].nbytes());
  }
  work.n_features = example_features.values.size(2);
  work.batch_rows = settings.batch_size;
  work.group_size = grid.group_size;
  // The ranks must agree on the batches, so all size their work for the weakest.
  work.n_threads = std::ranges::min(placements, {}, &Placement::n_threads).n_threads;
  work.gpu_bytes = least_gpu_bytes(placements);
  work.run_samples = stopping.tolerance || stopping.tallies_blocks
                         ? std::min(work.n_samples, stopping.block)
                         : work.n_samples;
  sampling = {device, settings.seed,
              settings.sampler == "stratified" ? static_cast<uint32_t>(settings.block_size) : 0,
              choose_tiling(plan, work)};
}

AuditSchedule Setup::audit_schedule(const Auditor& auditor) const {
  // With a tolerance, only the first block is certain to be drawn.
  const auto certain = [&](Range share) {
    return stopping.tolerance ? share.piece(0, stopping.block) : share;
  };
  const AuditedWork work{rows.end,
                         sampling.tiling.batch_rows * grid.n_row_groups,
                         certain(grid.samples(grid.group_size - 1, settings.samples)).size(),
                         sampling.tiling.divides_shared ? grid.group_size : 1,
                         std::ranges::max(placements, {}, &Placement::n_threads).n_threads,
                         least_gpu_bytes(placements) > 0};
  return schedule_audit(model, plan, work, auditor.n_runs(), certain(samples()));
}

// A plan that fails here has failed where the file's graph has run.
std::string Setup::audit_first_rows() const {
  const Batch first = examples.map([&](const at::Tensor& tensor) {
    return take_rows(tensor, Range{0, 2}.overlap({0, tensor.size(0)})).to(device);
  });
  const int64_t n_rows = first.row_ids.size(0);
  const Range drawn{0, std::min<int64_t>(sampling.tiling.tile_samples, 2)};
  const auto tap = std::make_shared<Tap>(Tap{drawn.end - 1, std::vector<Tensors>(n_rows)});
  SamplerOptions options = sampling;
  options.tiling.replayed_items = 0;
  Sampler sampler(plan, *task, options);
  try {
    sampler.run_sampled({sampler.run_shared(first.inputs), first.row_ids, first.labels,
                         options.tiling.trims ? plan.trimming->lengths(first.inputs) : at::Tensor(),
                         at::arange(n_rows), tap},
                        drawn);
  } catch (const InputError& error) {
    if (plan.rewrites == Rewrites::kNone) throw;
    return error.what();
  }
  return make_auditor().check(
      {to_device(first.inputs, at::kCPU), first.row_ids.cpu(), join_rows(tap->outputs)},
      tap->sample);
}

}  // namespace dropcast
