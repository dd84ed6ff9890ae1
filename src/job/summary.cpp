#include "job/summary.h"

#include <torch/version.h>

#include "cluster/nccl.h"
#include "job/agreement.h"
#include "options/option.h"
#include "results/pictures.h"
#include "results/report.h"

namespace dropcast {
namespace {

Json describe_versions() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string mpi = text.data();
  Json versions = {{"dropcast", DROPCAST_VERSION},
                   {"libtorch", TORCH_VERSION},
                   {"mpi", mpi.substr(0, mpi.find_first_of(",\n"))}};
  versions.update(gpu_versions());
  if (!nccl_version().empty()) versions["nccl"] = nccl_version();
  return versions;
}

Json describe_tiles(const Tiling& tiling) {
  return {{"shared_rows", tiling.shared_rows},
          {"tile_rows", tiling.tile_rows},
          {"tile_samples", tiling.tile_samples}};
}

std::vector<std::string> list_plain_paths(const CompiledModel& model) {
  std::vector<std::string> notes = model.plain_paths;
  for (const Member& member : model.members) {
    if (member.plan.plain_sites.empty()) continue;
    notes.push_back(fmt::format("the sites {}: no fast kernel takes their dtype or shape",
                                some_names(member.plan.plain_sites)));
  }
  return notes;
}

/// Of the first member.
Json describe_work(const CompiledModel& model) {
  const Member& first = model.members[0];
  const Tiling& tiling = first.sampling.tiling;
  Json work = {{"row_groups", model.grid.n_row_groups},
               {"sample_groups", model.grid.group_size},
               {"rewrites", kRewritesNames.at(static_cast<size_t>(first.plan.rewrites))},
               {"shared_part_divided", tiling.divides_shared},
               {"batch_rows", tiling.batch_rows},
               {"padding_trimmed", tiling.trims},
               {"shared_flops_per_row", first.analysis->dense_flops.first},
               {"sampled_flops_per_row", first.analysis->dense_flops.second}};
  if (!first.analysis->runs_alone.empty())
    work["runs_alone_because_of"] = first.analysis->runs_alone;
  if (model.parts().divides_rows()) work["part_tokens"] = model.parts().length;
  if (!model.cluster.device().is_cpu()) work["plain_paths"] = list_plain_paths(model);
  work.update(describe_tiles(tiling));
  return work;
}

Json describe_audit(const AuditTotals& totals) {
  return {{"rows", totals.n_rows},
          {"values", totals.n_values},
          {"sensitive_values", totals.n_sensitive},
          {"largest_difference", totals.largest_difference}};
}

Json describe_audit(const CompiledModel& model, const Json& ranks) {
  AuditTotals totals;
  for (const Json& rank : ranks) {
    const Json& audit = rank["audit"];
    totals.merge(
        {audit["rows"], audit["values"], audit["largest_difference"], audit["sensitive_values"]});
  }
  Json json = describe_audit(totals);
  json.update({{"tolerance", model.members[0].make_auditor().tolerance()},
               {"mismatches", model.mismatches}});
  return json;
}

Json describe_members(const CompiledModel& model, const SetArrays& main) {
  const std::vector<Json> metrics = score_members(model.task(), main);
  Json members = Json::array();
  for (const std::filesystem::path& path : models_of(model.settings)) {
    const size_t index = members.size();
    members.push_back(
        {{"model", path}, {"metrics", metrics.empty() ? Json::object() : metrics[index]}});
    members.back().update(model.facts[index].description);
  }
  return members;
}

void list_uncertain_rows(const FinishedRun& run, const SetArrays& main, Json& summary) {
  const Settings& settings = run.model.settings;
  const Task& task = run.model.task();
  const std::string score =
      settings.task.rank_by.empty() ? task.scores()[0] : settings.task.rank_by;
  const Shape ranked =
      run.choice.positions.empty()
          ? rank_rows(task, main, score, std::max(settings.task.most_uncertain, kReportedRows),
                      settings.seed)
          : run.choice.positions;
  const auto first = [&](int64_t n) {
    return Shape(ranked.begin(), ranked.begin() + std::min(n, std::ssize(ranked)));
  };
  Json& listed = summary["most_uncertain"];
  listed = {{"by", score}, {"rows", table_rows(task, main, run.feed.names, first(kReportedRows))}};
  if (!run.choice.gains.empty()) listed["gains"] = run.choice.gains;
  const Inputs& inputs = run.feed.dataset.value().main();
  if (main.has(kRowPictures)) {
    constexpr int64_t kReportedCases = 8;
    store_thumbnails(main.store, main[kRowPictures].gather(at::tensor(first(kReportedCases))));
  } else if (is_picture(run.feed.examples.inputs[0][0]) && inputs.can_go_back()) {
    const at::Tensor ids = main["rows"].gather(at::tensor(first(kReportedRows)));
    store_thumbnails(main.store, to_thumbnails(inputs.gather(ids).inputs[0]));
  }
  if (settings.task.most_uncertain == 0) return;
  write_table(main.store.folder() / "most_uncertain.csv", task, main, run.feed.names,
              first(settings.task.most_uncertain));
}

Json describe_placement(const Placement& placement) {
  Json json = {{"host", placement.host},
               {"local_rank", placement.local_rank},
               {"device", placement.device().str()},
               {"threads", placement.n_threads}};
  if (placement.gpu) json.update({{"bus_id", placement.gpu->bus_id}, {"gpu", placement.gpu->name}});
  return json;
}

std::string closing_text(const Json& summary) {
  std::string text = fmt::format(
      "{} rows x {}{} samples in {}", summary["rows"].dump(),
      summary.contains("members") ? fmt::format("{} members x ", summary["members"].size()) : "",
      summary["settings"]["samples"].dump(), duration_text(summary["seconds"]["steps"]));
  const Json plain = summary.value("plain_metrics", Json::object());
  for (const auto& [name, value] : summary["metrics"].items()) {
    if (!value.is_number()) continue;
    text += fmt::format("\n  {:<22}{:>10.4f}", name, value.get<double>());
    if (plain.value(name, Json()).is_number())
      text += fmt::format("   (plain pass {:.4f})", plain[name].get<double>());
  }
  return text;
}

}  // namespace

std::vector<std::string> opening_lines(const CompiledModel& model, int64_t n_rows, int64_t n_done) {
  const int n_ranks = model.world().size();
  int64_t n_sites = 0;
  for (const MemberFacts& member : model.facts) n_sites += member.n_sites;
  std::vector<std::string> lines{fmt::format(
      "rows {}, {}samples {}, sites {}, on {} {} rank{} ({}), in {}",
      n_rows == kOpenEnded ? "as they come" : std::to_string(n_rows),
      model.grid.n_members > 1 ? fmt::format("members {}, ", model.grid.n_members) : "",
      model.settings.samples, n_sites, n_ranks, model.cluster.device().is_cpu() ? "CPU" : "GPU",
      n_ranks == 1 ? "" : "s", model.group.transport->name(), model.precision.name())};
  if (!model.group.why_not_nccl.empty())
    lines.push_back("using MPI, since NCCL can't serve: " + model.group.why_not_nccl);
  for (const MemberFacts& member : model.facts) {
    if (member.runs_alone.empty()) continue;
    lines.push_back(
        fmt::format("rows and samples run one at a time, since the graph does not show that {} "
                    "keeps rows apart",
                    member.runs_alone));
  }
  for (const std::string& note : list_plain_paths(model))
    lines.push_back("taking the plain path for " + note);
  if (n_done > 0) lines.push_back(fmt::format("resuming from row {}", n_done));
  return lines;
}

Json describe_ranks(const CompiledModel& model, const Notes& notes) {
  const int rank = model.world().rank();
  Json mine = {{"rank", rank}};
  mine.update(describe_placement(model.cluster.placement()));
  mine["row_group"] = model.grid.row_group(rank);
  const auto position = [&](const Member& member, int64_t sample) {
    return member.index * model.grid.n_samples + sample;
  };
  mine["samples"] = {position(model.members.front(), model.members.front().samples.begin),
                     position(model.members.back(), model.members.back().samples.end)};
  if (model.grid.n_members > 1) mine["members"] = collect(model.members, &Member::index);
  if (!model.cluster.device().is_cpu()) mine["replayed_tiles"] = notes.n_replayed_tiles;
  mine["audit"] = describe_audit(notes.audited);
  if (notes.shrunk) mine["shrunk_to"] = describe_tiles(*notes.shrunk);
  for (size_t i = 0; i < kPhaseNames.size(); ++i)
    mine["seconds"][kPhaseNames.at(i)] = notes.times.seconds(i);
  return gather_json(model.world(), mine);
}

void publish_results(const FinishedRun& run, Folder& folder, const Console& console,
                     bool is_scratch) {
  const Stopwatch watch;
  const CompiledModel& model = run.model;
  const auto& [main, keeps, n_done] = run.rows;
  ArrayStore& store = main.store;
  Json summary = {{"format_version", kFormatVersion},
                  {"rows", main.n_rows()},
                  {"resumed_from_row", run.resumed_from}};
  // A task whose predictions are not its rows replaces the table, and lists its own uncertain ones.
  if (keeps("predictions.csv"))
    write_table(store.folder() / "predictions.csv", model.task(), main, run.feed.names);
  if (run.feed.names.texts && !model.task().word_table().empty())
    write_word_table(store.folder() / model.task().word_table(), model.task(), main,
                     run.feed.names);
  summary.update(score_results(model.task(), main, model.grid.n_members));
  if (!run.feed.names.classes.empty()) summary["class_names"] = run.feed.names.classes;
  if (!summary.contains("most_uncertain")) list_uncertain_rows(run, main, summary);
  summary.update({{"settings", settings_json(model.settings, Option::Scope::kOwn)},
                  {"versions", describe_versions()}});
  summary.update(model.facts[0].description);
  if (model.grid.n_members > 1) summary["members"] = describe_members(model, main);
  summary.update({{"transport", model.group.transport->name()},
                  {"work", describe_work(model)},
                  {"precision", model.precision.describe(run.rounding)},
                  {"audit", describe_audit(model, run.ranks)},
                  {"ranks", run.ranks}});
  run.identity.add_to(summary, n_done);
  if (!model.group.why_not_nccl.empty()) summary["why_not_nccl"] = model.group.why_not_nccl;
  summary["seconds"] = {{"start_up", run.times.start_up_s},
                        {"steps", run.times.steps_s},
                        {"selection", run.times.selection_s},
                        {"metrics", watch.seconds()}};
  write_report(Json::parse(json_text(summary)), store);
  folder.publish(summary, keeps);
  for (const Json& warning : summary.value("warnings", Json::array()))
    console.warn("warning: " + warning.get<std::string>());
  console.say(closing_text(summary));
  if (!is_scratch)
    console.say(
        fmt::format("the results are in {}; open report.html there", model.settings.out.string()));
}

}  // namespace dropcast
