#include "results/scaling.h"

#include "results/chart.h"
#include "results/folder.h"
#include "support/csv.h"
#include "support/errors.h"

namespace dropcast {
namespace {

struct Run {
  std::string folder;
  Json identity;
  int64_t n_ranks = 0;
  int64_t n_rows = 0;
  int64_t n_samples = 0;
  std::string split;
  std::string divided;  ///< The split without its counts, which change with every run.
  double seconds = 0;
  double start_up_s = 0;
  double work = 0;  ///< Rows times samples, in this run.
  double speed_up = 1;
  double efficiency = 1;
};

Run read_run(const std::string& folder) {
  const Json summary = read_summary(folder);
  const Json& work = summary.at("work");
  std::string divided = work.at("sample_groups") == 1 ? "rows" : "rows and samples";
  if (work.at("row_groups") == 1) divided = "samples";
  Run run{folder,
          summary.at("identity"),
          std::ssize(summary.at("ranks")),
          summary.at("rows"),
          summary.at("settings").at("samples"),
          fmt::format("{} row x {} sample groups{}", work.at("row_groups").dump(),
                      work.at("sample_groups").dump(),
                      work.at("shared_part_divided") == true ? " + shared part divided" : ""),
          divided,
          summary.at("seconds").at("steps"),
          summary.at("seconds").at("start_up")};
  if (summary.at("resumed_from_row") != 0)
    refuse("{} was resumed, so its time is not that of a whole run", folder);
  run.work = static_cast<double>(run.n_rows) * static_cast<double>(run.n_samples);
  return run;
}

void check_same_job(const Run& first, const Run& run) {
  for (const auto& [key, value] : first.identity.items()) {
    const bool may_grow = key == "samples" || (key == "input" && run.n_rows != first.n_rows);
    if (may_grow || value == run.identity.value(key, Json())) continue;
    refuse("{} and {} are not the same job: they differ in {}", first.folder, run.folder, key);
  }
}

/// With equal samples, the means agree to rounding. With more samples, to their standard error.
void check_results(const Run& first, const Run& run) {
  const ArrayStore a(first.folder);
  const ArrayStore b(run.folder);
  const bool has_same_samples = first.n_samples == run.n_samples;
  double n_apart = 0;
  double n_values = 0;
  for_each_chunk((first.n_rows < run.n_rows ? a : b)["mean"], [&](Range rows) {
    const at::Tensor mean = a["mean"].read(rows).to(at::kDouble);
    at::Tensor allowed = 1e-3 * (mean.abs() + mean.abs().mean());
    if (!has_same_samples) {
      allowed += 5 * (at::maximum(a["variance"].read(rows), b["variance"].read(rows)) /
                      std::min(first.n_samples, run.n_samples))
                         .sqrt();
    }
    n_apart += ((b["mean"].read(rows) - mean).abs() > allowed).sum().item<double>();
    n_values += static_cast<double>(mean.numel());
  });
  if (n_apart <= (has_same_samples ? 0 : 0.02 * n_values)) return;
  fail("the results of {} and {} disagree, in {} of {} means", first.folder, run.folder, n_apart,
       n_values);
}

bool changes_split(const std::vector<Run>& runs, size_t i) {
  return i > 0 && runs[i - 1].n_ranks > 1 && runs[i].divided != runs[i - 1].divided;
}

std::string plot(const std::vector<Run>& runs) {
  Chart speed{"Ranks",
              "Speed-up",
              {{"ideal", Chart::Mark::kGuide, {}}, {"measured", Chart::Mark::kDots, {}}},
              {},
              true};
  Chart efficiency = speed;
  efficiency.y_label = "Efficiency";
  for (size_t i = 0; i < runs.size(); ++i) {
    const auto ranks = static_cast<double>(runs[i].n_ranks);
    speed.series[0].points.push_back({ranks, ranks / static_cast<double>(runs[0].n_ranks)});
    speed.series[1].points.push_back({ranks, runs[i].speed_up});
    efficiency.series[0].points.push_back({ranks, 1});
    efficiency.series[1].points.push_back({ranks, runs[i].efficiency});
    if (changes_split(runs, i)) speed.notes.push_back({ranks, "split by " + runs[i].divided});
  }
  efficiency.notes = speed.notes;
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" width="{}" height="{}"><rect width="100%" height="100%" fill="#fff"/>{}{}</svg>)",
      2 * Chart::kWidth, Chart::kHeight, speed.svg(), efficiency.svg(Chart::kWidth));
}

}  // namespace

std::string study_scaling(const std::vector<std::string>& folders, const std::filesystem::path& out,
                          bool overwrite) {
  std::vector<Run> runs = collect(folders, read_run);
  std::ranges::stable_sort(runs, {}, &Run::n_ranks);
  const bool is_strong =
      std::ranges::all_of(runs, [&](const Run& run) { return run.work == runs[0].work; });
  constexpr std::string_view kLine = "{:>5} {:>9} {:>8} {:>10} {:>9} {:>11}  {}\n";
  std::string text =
      fmt::format("{} scaling, start-up left out\n", is_strong ? "Strong" : "Weak") +
      fmt::format(kLine, "ranks", "rows", "samples", "seconds", "speed-up", "efficiency", "split");
  std::string csv =
      "ranks,rows,samples,seconds,start_up_seconds,speed_up,efficiency,split,folder\n";
  for (size_t i = 0; i < runs.size(); ++i) {
    Run& run = runs[i];
    check_same_job(runs[0], run);
    if (i > 0) check_results(runs[0], run);
    run.speed_up = run.work / run.seconds / (runs[0].work / runs[0].seconds);
    run.efficiency =
        run.speed_up * static_cast<double>(runs[0].n_ranks) / static_cast<double>(run.n_ranks);
    text += fmt::format(kLine, run.n_ranks, run.n_rows, run.n_samples,
                        fmt::format("{:.3f}", run.seconds), fmt::format("{:.2f}", run.speed_up),
                        fmt::format("{:.0f}%", 100 * run.efficiency),
                        run.split + (changes_split(runs, i) ? "  <- the split changes" : ""));
    csv += fmt::format("{},{},{},{:.6g},{:.6g},{:.4f},{:.4f},{},{}\n", run.n_ranks, run.n_rows,
                       run.n_samples, run.seconds, run.start_up_s, run.speed_up, run.efficiency,
                       run.split, csv_text(run.folder));
  }
  return text + fmt::format("The results agree. Wrote {}\n",
                            write_outputs(out, overwrite,
                                          {{"scaling.csv", csv}, {"scaling.svg", plot(runs)}}));
}

}  // namespace dropcast
