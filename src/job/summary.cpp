#include "job/summary.h"

#include <torch/version.h>

#include "cluster/nccl.h"
#include "job/settings.h"
#include "results/pictures.h"
#include "results/progress.h"
#include "results/report.h"
#include "support/errors.h"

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

Json describe_work(const Setup& setup) {
  Json work = {{"row_groups", setup.grid.n_row_groups},
               {"sample_groups", setup.grid.group_size},
               {"rewrites", kRewritesNames.at(static_cast<size_t>(setup.plan.rewrites))},
               {"shared_part_divided", setup.sampling.tiling.divides_shared},
               {"batch_rows", setup.sampling.tiling.batch_rows},
               {"padding_trimmed", setup.sampling.tiling.trims},
               {"shared_flops_per_row", setup.model.dense_flops.first},
               {"sampled_flops_per_row", setup.model.dense_flops.second}};
  if (!setup.model.runs_alone.empty()) work["runs_alone_because_of"] = setup.model.runs_alone;
  if (setup.plan.parts.divides_rows()) work["part_tokens"] = setup.plan.parts.length;
  if (!setup.device.is_cpu()) work["plain_paths"] = list_plain_paths(setup);
  work.update(describe_tiles(setup.sampling.tiling));
  return work;
}

Json describe_audit(const AuditTotals& totals) {
  return {{"rows", totals.n_rows},
          {"values", totals.n_values},
          {"sensitive_values", totals.n_sensitive},
          {"largest_difference", totals.largest_difference}};
}

Json describe_audit(const Setup& setup, const Json& ranks) {
  AuditTotals totals;
  for (const Json& rank : ranks) {
    const Json& audit = rank["audit"];
    totals.n_rows += audit["rows"].get<int64_t>();
    totals.n_values += audit["values"].get<int64_t>();
    totals.n_sensitive += audit["sensitive_values"].get<int64_t>();
    totals.largest_difference =
        std::max(totals.largest_difference, audit["largest_difference"].get<double>());
  }
  Json json = describe_audit(totals);
  json.update({{"tolerance", setup.make_auditor().tolerance()}, {"mismatches", setup.mismatches}});
  return json;
}

void list_uncertain_rows(const Setup& setup, const SetArrays& main, Json& summary) {
  const TaskSettings& settings = setup.settings.task;
  ArrayStore& store = main.store;
  const std::string score = settings.rank_by.empty() ? setup.task->scores()[0] : settings.rank_by;
  const Shape ranked = find_most_uncertain(*setup.task, main, score,
                                           std::max(settings.most_uncertain, kReportedRows));
  const auto first = [&](int64_t n) {
    return Shape(ranked.begin(), ranked.begin() + std::min(n, std::ssize(ranked)));
  };
  summary["most_uncertain"] = {
      {"by", score}, {"rows", table_rows(*setup.task, main, setup.names, first(kReportedRows))}};
  store_thumbnails(store, first(kReportedRows), [&](int64_t position) {
    return setup.dataset->read({position, position + 1}).inputs[0][0];
  });
  if (settings.most_uncertain == 0) return;
  write_table(store.folder() / "most_uncertain.csv", *setup.task, main, setup.names,
              first(settings.most_uncertain));
}

Json describe_placement(const Placement& placement) {
  Json json = {{"host", placement.host},
               {"local_rank", placement.local_rank},
               {"device", placement.device().str()},
               {"threads", placement.n_threads}};
  if (placement.gpu) json.update({{"bus_id", placement.gpu->bus_id}, {"gpu", placement.gpu->name}});
  return json;
}

Json describe_sites(const std::vector<Site>& sites) {
  return collect(sites, [](const Site& site) {
    return Json{{"name", site.name},
                {"class", site.module_type},
                {"kind", site.kind_text()},
                {"rate", site.is_dropout() ? Json(site.rate) : Json()},
                {"number", site.stream.site}};
  });
}

}  // namespace

std::vector<std::string> list_plain_paths(const Setup& setup) {
  std::vector<std::string> notes = setup.kernel_notes;
  if (!setup.plan.plain_sites.empty()) {
    notes.push_back(fmt::format("the sites {}: no fast kernel takes their dtype or shape",
                                some_names(setup.plan.plain_sites)));
  }
  return notes;
}

Json describe_ranks(const Setup& setup, const Outcome& outcome, const PhaseTimes& times) {
  Json mine = {{"rank", setup.world.rank()}};
  mine.update(describe_placement(setup.placements[setup.world.rank()]));
  mine["row_group"] = setup.grid.row_group(setup.world.rank());
  mine["samples"] = {setup.samples().begin, setup.samples().end};
  if (!setup.device.is_cpu()) mine["replayed_tiles"] = outcome.n_replayed_tiles;
  mine["audit"] = describe_audit(outcome.audited);
  if (outcome.shrunk) mine["shrunk_to"] = describe_tiles(*outcome.shrunk);
  for (size_t i = 0; i < kPhaseNames.size(); ++i)
    mine["seconds"][kPhaseNames.at(i)] = times.seconds(i);
  return collect(setup.world.all().all_gather(json_text(mine)),
                 [](const std::string& text) { return Json::parse(text); });
}

Json publish_results(const Setup& setup, const Recorder& recorder, const Json& ranks,
                     const RunTimes& times) {
  const Stopwatch watch;
  ArrayStore& store = recorder.store();
  const auto keeps = std::bind_front(&ResultFiles::keeps, &recorder.files());
  const SetArrays main{store, "", recorder.files().stored_columns()};
  std::vector<Site> sites = setup.model.sites;
  std::erase_if(sites, [](const Site& site) { return !site.is_on(); });
  Json summary = {{"format_version", kFormatVersion},
                  {"rows", setup.dataset->main().n_rows()},
                  {"resumed_from_row", setup.rows.begin}};
  // A task whose predictions are not its rows replaces the table, and lists its own uncertain ones.
  if (keeps("predictions.csv"))
    write_table(store.folder() / "predictions.csv", *setup.task, main, setup.names);
  summary.update(evaluate(*setup.task, main));
  if (!summary.contains("most_uncertain")) list_uncertain_rows(setup, main, summary);
  summary.update({{"settings", all_settings(setup.settings)},
                  {"versions", describe_versions()},
                  {"model_format", setup.model_format},
                  {"sites", describe_sites(sites)},
                  {"frozen_norms", setup.model.frozen_norms},
                  {"kept_in_eval", collect(setup.model.kept_in_eval,
                                           [](const KeptModule& kept) {
                                             return Json{{"module", kept.name}, {"why", kept.why}};
                                           })},
                  {"transport", setup.transport->name()},
                  {"work", describe_work(setup)},
                  {"precision", setup.precision.describe(setup.rounding)},
                  {"audit", describe_audit(setup, ranks)},
                  {"ranks", ranks},
                  {"identity", setup.identity.get()}});
  if (!setup.transport_note.empty()) summary["why_not_nccl"] = setup.transport_note;
  summary["seconds"] = {
      {"start_up", times.start_up_s}, {"steps", times.steps_s}, {"metrics", watch.seconds()}};
  write_report(Json::parse(json_text(summary)), store);
  setup.folder->publish(summary, keeps);
  return summary;
}

std::string closing_text(const Json& summary) {
  const Json& settings = summary["settings"];
  std::string text =
      fmt::format("dropcast: {} rows x {} samples in {}\n", summary["rows"].dump(),
                  settings["samples"].dump(), duration_text(summary["seconds"]["steps"]));
  const Json plain = summary.value("plain_metrics", Json::object());
  for (const auto& [name, value] : summary["metrics"].items()) {
    if (!value.is_number()) continue;
    text += fmt::format("  {:<22}{:>10.4f}", name, value.get<double>());
    if (plain.value(name, Json()).is_number())
      text += fmt::format("   (plain pass {:.4f})", plain[name].get<double>());
    text += '\n';
  }
  return text + fmt::format("dropcast: the results are in {}; open report.html there\n",
                            settings["out"].get<std::string>());
}

}  // namespace dropcast
