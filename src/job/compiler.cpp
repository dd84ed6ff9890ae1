#include "job/compiler.h"

#include "job/agreement.h"
#include "job/first_rows.h"
#include "sampler/kernel_checks.h"
#include "sampler/self_check.h"
#include "sampler/token_scores.h"

namespace dropcast {
namespace {

/// What one row and one sample add to the statistics.
Features example_features(const Member& member, const Batch& examples) {
  if (examples.targets.defined())
    return {at::zeros({1, 1, 1 + kTokenFeatures * examples.targets.size(1)})};
  std::vector<ModelOutput> all = member.analysis->outputs;
  if (member.plan.parts.divides_rows()) all[0].row_shape[0] = member.plan.parts.length;
  all.insert(all.end(), member.analysis->added_outputs.begin(),
             member.analysis->added_outputs.end());
  const Tensors outputs = collect(all, [](const ModelOutput& output) {
    return at::ones(with_rows(1, with_rows(1, output.row_shape)), output.dtype);
  });
  return member.part_task->features(outputs, take_rows(examples.labels, {0, 1}));
}

void check_score(const Settings& settings, const Task& task) {
  std::vector<std::string> scores = task.scores();
  if (std::ranges::count(scores, "mutual_information") > 0) scores.emplace_back("power_bald");
  if (task.has_one_label()) {
    scores.insert(scores.end(), {"batch_bald", "epig"});
  } else if (compares_samples(settings)) {
    refuse("BatchBALD and EPIG need one label for each row, and this model predicts several");
  }
  const std::string& score = settings.task.rank_by;
  if (score.empty() || std::ranges::count(scores, score) > 0) return;
  refuse("--rank-by {} is not a score of this task. It has: {}", score, fmt::join(scores, ", "));
}

bool may_have_padding(const TaskSettings& task) {
  return task.name == "raw" || task.name == "classification" || task.name == "tagging" ||
         task.name == "regression";
}

}  // namespace

Compiler::Compiler(Cluster& cluster, const Settings& settings, const Grid& grid,
                   const MemberFiles& files, const Feed& feed, Console console)
    : world_(cluster.world()),
      task_settings_(settings),
      feed_(feed),
      console_(std::move(console)),
      draft_{cluster, cluster.row_group(grid), settings, grid} {
  if (settings.task.fits_noise) task_settings_.task.noise_precision = 1;
  std::map<int64_t, MemberFacts> facts;
  world_.together([&] {
    for (const auto& [index, opened] : files) {
      for_member(settings, index, [&] {
        const Member& member = draft_.members.emplace_back(analyse_member(index, *opened.file));
        facts[index] = MemberFacts::of(opened, *member.analysis, *member.task);
      });
    }
    task_ = draft_.members[0].task;
    check_score(settings, *task_);
    check_masks(cluster.device());
  });
  draft_.facts = share_facts(world_, settings, grid, facts);
}

Member Compiler::analyse_member(int64_t index, const ModelFile& file) const {
  const Settings& settings = draft_.settings;
  Member member{index, draft_.grid.samples(world_.rank(), index),
                match_inputs(file, feed_.input_names, feed_.examples.inputs)};
  const Tensors rows = collect(member.places, [&](int64_t place) {
    return place < 0 ? at::Tensor() : feed_.examples.inputs[place].to(draft_.cluster.device());
  });
  std::erase(member.places, -1);
  ModelRequest request{settings.sites, settings.output, settings.augment,
                       settings.task.name == "segmentation"};
  request.cuts_head = settings.task.name == "likelihood";
  if (may_have_padding(settings.task)) request.padding = settings.task.padding;
  // A case is normalised as it is read.
  if (settings.cases.are_cases) request.augment = {settings.augment.transforms};
  member.analysis = std::make_shared<Analysis>(analyse(file, rows, request));
  check_sites(member.analysis->sites, member.analysis->mode, settings.sites);
  if (member.analysis->tokens.padding && settings.task.name == "regression" &&
      settings.calibration.has_labels())
    refuse(
        "a regression with padding takes no calibration set. If the padding is to count, give "
        "--padding none");
  make_tasks(member);
  return member;
}

void Compiler::make_tasks(Member& member) const {
  member.task = make_task(task_settings_, *member.analysis);
  member.part_task = member.task;
  if (!member.plan.parts.divides_rows()) return;
  Analysis of_part = *member.analysis;
  of_part.outputs[0].row_shape[0] = member.plan.parts.length;
  member.part_task = make_task(task_settings_, of_part);
}

Compiler::Result Compiler::compile(const Json& checkpoint, int64_t n_rows_done) {
  choose_kernels();
  if (!checkpoint.is_null()) {
    world_.together(
        [&] { draft_.precision.resume(checkpoint.value("precision", Json()), n_rows_done); });
    draft_.mismatches = checkpoint.value("mismatches", Json::array());
  }
  rewrites_ = draft_.settings.no_rewrites
                  ? Rewrites::kNone
                  : static_cast<Rewrites>(std::min<size_t>(draft_.mismatches.size(), 2));
  return plan();
}

void Compiler::choose_kernels() {
  const std::optional<Gpu>& gpu = draft_.cluster.placement().gpu;
  Json found = Json::array();
  world_.together([&] {
    draft_.precision = Precision(draft_.settings, draft_.facts, gpu.has_value());
    for (const Member& member : draft_.members) {
      if (!gpu || draft_.settings.no_rewrites || !member.analysis->runs_alone.empty()) continue;
      Kernels kernels;
      const std::vector<std::string> reasons =
          check_gpu_kernels(*gpu, member.analysis->graph, draft_.precision.arithmetic(), kernels);
      for (size_t i = 0; i < reasons.size(); ++i)
        found.push_back({member.index, i, kernels.has(static_cast<Kernel>(i)), reasons[i]});
    }
  });
  kernels_.resize(draft_.grid.n_members);
  if (!gpu) return;
  std::map<std::pair<size_t, Kernel>, bool> is_on;
  std::map<size_t, std::string> reasons;
  for (const Json& theirs : gather_json(world_, found)) {
    for (const Json& check : theirs) {
      is_on.try_emplace({check[0], check[1]}, true).first->second &= check[2].get<bool>();
      if (!check[3].get<std::string>().empty()) reasons.try_emplace(check[1], check[3]);
    }
  }
  for (const auto& [which, has] : is_on) kernels_[which.first].set(which.second, has);
  for (const auto& [kernel, reason] : reasons)
    draft_.plain_paths.push_back(fmt::format("{}: {}", kKernelNames.at(kernel), reason));
  for (const Kernels& kernels : kernels_) draft_.precision.limit_to(kernels);
}

Compiler::Result Compiler::plan() {
  auto model = std::make_unique<CompiledModel>(draft_);
  std::string fault;
  world_.together([&] {
    for (Member& member : model->members) {
      if (fault.empty())
        for_member(model->settings, member.index, [&] { fault = plan_member(member, *model); });
    }
  });
  model->rounding = merge_over_ranks(world_, model->rounding);
  if (fault = first_nonempty(world_.all(), fault); !fault.empty()) {
    // What has ruled an arithmetic out stays in the summary.
    if (model->rounding.n_rows > 0) draft_.rounding = model->rounding;
    model.reset();
    return step_back(fault);
  }
  if (model->rounding.n_rows == 0) model->rounding = draft_.rounding;
  int64_t batch_rows = INT64_MAX;
  world_.together([&] {
    for (Member& member : model->members) {
      Tiling& tiling = member.sampling.tiling;
      batch_rows = std::min(batch_rows, tiling.batch_rows);
      if (tiling.replayed_items > 0 && !replays_first_rows(member, member.own_view(feed_.examples)))
        tiling.replayed_items = 0;
    }
  });
  batch_rows = -world_.all().max(-batch_rows);
  for (Member& member : model->members) member.sampling.tiling.batch_rows = batch_rows;
  return model;
}

std::string Compiler::plan_member(Member& member, CompiledModel& model) const {
  const Settings& settings = model.settings;
  // Every rank must choose the same rewrites, so all weigh them by the largest share.
  PlanRequest request{rewrites_,
                      model.cluster.device(),
                      model.grid.largest_share(member.index),
                      member.task->ignores_padding(),
                      model.precision.arithmetic(),
                      kernels_[member.index]};
  // A tolerance stops a row as a whole, and members would choose parts that differ.
  request.may_divide_rows =
      (settings.task.name == "raw" || settings.task.name == "classification") &&
      !settings.tolerance && model.grid.n_members == 1 &&
      !(settings.save_samples && feed_.sets[0].is_open_ended());
  member.plan = make_plan(*member.analysis, request);
  make_tasks(member);
  member.stopping = {settings.block_size,        settings.tolerance,
                     member.task->n_judged(),    member.task->judges_probabilities(),
                     model.grid.sample_unit > 1, model.facts[member.index].rates};
  const Features features = example_features(member, feed_.examples);
  if (!model.example_features.values.defined()) model.example_features = features;
  member.sampling = {
      request.device, seed_of_member(settings.seed, member.index),
      settings.sampler == "stratified" ? static_cast<uint32_t>(settings.block_size) : 0,
      choose_sizes(member, features.values.size(2))};
  const Batch first = member.own_view(feed_.examples);
  std::string fault = settings.no_audit ? "" : audit_first_rows(member, first, model.precision);
  if (!fault.empty() || is_float32(member.plan.arithmetic)) return fault;
  // No rewrite that weighs a rank's share of the samples may change what is measured.
  request.n_samples = 1;
  request.arithmetic = Arithmetic::kFloat;
  member.exact_plan = make_plan(*member.analysis, request);
  Rounding rounding = gauge_first_rows(member, first, settings.samples);
  fault = model.precision.judge(rounding);
  // Those rows count once, however many ranks have measured them.
  if (world_.rank() != model.grid.holders(member.index).begin) rounding.n_rows = 0;
  model.rounding.merge(rounding);
  return fault;
}

Tiling Compiler::choose_sizes(const Member& member, int64_t n_features) const {
  const Grid& grid = draft_.grid;
  const std::vector<Placement>& placements = draft_.cluster.placements();
  Workload work;
  work.n_rows =
      ceil_div(std::ranges::max(feed_.sets, {}, &SetInfo::n_rows).n_rows, grid.n_row_groups);
  work.n_samples = grid.largest_share(member.index);
  // A leader holds the statistics of the other members too.
  work.input_row_bytes = 16 * n_features * (grid.n_members - 1);
  for (const at::Tensor& input : feed_.examples.inputs)
    work.input_row_bytes += static_cast<int64_t>(input[0].nbytes());
  work.n_features = n_features;
  work.batch_rows = draft_.settings.batch_size;
  work.group_size = grid.n_members == 1 ? grid.group_size : 1;
  // The ranks must agree on the batches, so all size their work for the weakest.
  work.n_threads = std::ranges::min(placements, {}, &Placement::n_threads).n_threads;
  work.gpu_bytes = least_gpu_bytes(placements);
  const StoppingRule& rule = member.stopping;
  work.run_samples =
      rule.tolerance || rule.tallies_blocks ? std::min(work.n_samples, rule.block) : work.n_samples;
  return choose_tiling(member.plan, work);
}

Compiler::Result Compiler::step_back(const std::string& fault) {
  has_stepped_back_ = true;
  if (const std::string news = draft_.precision.step_back(fault); !news.empty()) {
    console_.say(news);
  } else {
    turn_rewrites_off(fault);
  }
  return plan();
}

void Compiler::turn_rewrites_off(const std::string& mismatch) {
  const bool has_kernels = rewrites_ == Rewrites::kAll;
  const auto runs_alone = [](const MemberFacts& facts) { return !facts.runs_alone.empty(); };
  world_.together([&] {
    if (rewrites_ == Rewrites::kNone || std::ranges::all_of(draft_.facts, runs_alone)) {
      fail(
          "the audit has failed without any rewrite, so the results can't be trusted: {}. The "
          "model or the device does not give the same twice",
          mismatch);
    }
    if (!has_kernels && !is_float32(draft_.precision.arithmetic())) {
      refuse("--precision {} is too coarse for this model: {}. Use fp32", draft_.settings.precision,
             mismatch);
    }
  });
  if (world_.is_root()) {
    console_.warn(fmt::format(
        "the audit has found a mismatch: {}. Starting again with {} rewrites off, which is slower. "
        "Please report it",
        mismatch, has_kernels ? "most" : "all"));
  }
  draft_.mismatches.push_back(mismatch);
  rewrites_ = has_kernels ? Rewrites::kBatching : Rewrites::kNone;
}

Compiler::Result Compiler::with_noise_precision(const CompiledModel& last, double precision) {
  task_settings_.task.noise_precision = precision;
  auto model = std::make_unique<CompiledModel>(last);
  for (Member& member : model->members) make_tasks(member);
  return model;
}

}  // namespace dropcast
