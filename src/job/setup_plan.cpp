// The part of the set-up that is done again when the audit has found a fault.

#include "job/setup.h"
#include "sampler/kernel_checks.h"
#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {

void Setup::choose_kernels() {
  const std::optional<Gpu>& gpu = placements[world.rank()].gpu;
  std::vector<std::string> reasons;
  world.together([&] {
    precision = Precision(settings, model, gpu.has_value());
    if (gpu && !settings.no_rewrites && model.runs_alone.empty())
      reasons = check_gpu_kernels(*gpu, model.graph, precision.arithmetic(), kernels);
  });
  for (size_t i = 0; i < reasons.size(); ++i) {
    const auto kernel = static_cast<Kernel>(i);
    kernels.set(kernel, world.all().max(kernels.has(kernel) ? 0 : 1) == 0);
    if (const std::string reason = first_nonempty(world.all(), reasons[i]); !reason.empty())
      kernel_notes.push_back(fmt::format("{}: {}", kKernelNames.at(i), reason));
  }
  precision.limit_to(kernels);
  const Json before =
      Json::parse(world.all().broadcast(json_text(folder ? folder->previous() : Json())));
  world.together([&] {
    if (!before.is_null()) precision.resume(before.value("precision", Json()), rows.begin);
  });
}

void Setup::plan_with(Rewrites rewrites) {
  std::string fault;
  world.together([&] {
    plan = {};
    exact_plan = {};
    // Every rank must choose the same rewrites, so all weigh them by the largest share.
    PlanRequest request{rewrites,
                        device,
                        grid.samples(0, settings.samples).size(),
                        task->ignores_padding(),
                        precision.arithmetic(),
                        kernels};
    // A tolerance stops a row as a whole.
    request.may_divide_rows =
        (settings.task.name == "raw" || settings.task.name == "classification") &&
        !settings.tolerance;
    plan = make_plan(model, request);
    describe_statistics();
    choose_sizes();
    if (!settings.no_audit) fault = audit_first_rows();
    if (!fault.empty() || is_float32(plan.arithmetic)) return;
    // No rewrite that weighs a rank's share of the samples may change what is measured.
    request.n_samples = 1;
    request.arithmetic = Arithmetic::kFloat;
    exact_plan = make_plan(model, request);
    fault = gauge_first_rows();
  });
  fault = first_nonempty(world.all(), fault);
  if (!fault.empty()) return step_back(fault);
  world.together([&] {
    if (sampling.tiling.replayed_items == 0) return;
    const Batch first = examples.map([&](const at::Tensor& tensor) { return tensor.to(device); });
    if (!can_replay(plan, part_task(), first.inputs, first.labels, make_auditor().tolerance()))
      sampling.tiling.replayed_items = 0;
  });
}

void Setup::step_back(const std::string& fault) {
  rows.begin = 0;
  const std::string news = precision.step_back(fault);
  if (news.empty()) return turn_rewrites_off(fault);
  if (world.is_root() && !settings.quiet) fmt::print(stderr, "dropcast: {}\n", news);
  plan_with(plan.rewrites);
}

std::string Setup::gauge_first_rows() {
  const Batch first = examples.map([&](const at::Tensor& tensor) { return tensor.to(device); });
  rounding = {};
  for (int64_t row = 0; row < first.row_ids.size(0); ++row) {
    rounding.merge(make_gauge().measure(take_rows(first.inputs, {row, row + 1}),
                                        take_rows(first.row_ids, {row, row + 1})));
  }
  return precision.judge(rounding);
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
    if (!has_kernels && !is_float32(plan.arithmetic))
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

AuditSchedule Setup::audit_schedule() const {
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
  return schedule_audit(model, plan, work, certain(samples()));
}

// A plan that fails here has failed where the file's graph has run.
std::string Setup::audit_first_rows() const {
  const Batch first = examples.map([&](const at::Tensor& tensor) {
    return take_rows(tensor,
                     Range{0, plan.parts.divides_rows() ? 1 : 2}.overlap({0, tensor.size(0)}))
        .to(device);
  });
  const int64_t n_rows = first.row_ids.size(0);
  const Range drawn{0, std::min<int64_t>(sampling.tiling.tile_samples, 2)};
  const auto tap = std::make_shared<Tap>(Tap{drawn.end - 1, std::vector<Tensors>(n_rows)});
  SamplerOptions options = sampling;
  options.tiling.replayed_items = 0;
  Sampler sampler(plan, part_task(), options);
  try {
    sampler.run_sampled({sampler.run_shared(first.inputs), first.row_ids, first.labels,
                         options.tiling.trims ? plan.trimming->lengths(first.inputs) : at::Tensor(),
                         at::arange(n_rows), tap},
                        drawn);
  } catch (const InputError& error) {
    if (plan.rewrites == Rewrites::kNone) throw;
    return error.what();
  }
  if (sampler.has_overflowed()) return precision.overflow();
  return make_auditor().check(
      {to_device(first.inputs, at::kCPU), first.row_ids.cpu(), join_rows(tap->outputs)},
      tap->sample);
}

}  // namespace dropcast
