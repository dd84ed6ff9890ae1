#include "tasks/scoring.h"

#include <regex>
#include <span>

#include "data/dataset.h"
#include "tasks/groups.h"
#include "tasks/ranking.h"

namespace dropcast {
namespace {

Columns task_columns(const Task& task, const SetArrays& set, Range rows) {
  if (set.stored_columns.empty()) return task.columns(set, rows);
  Columns columns;
  for (const Column& column : set.stored_columns) {
    if (!set.has(kColumnPrefix + column.name)) continue;
    columns.push_back(column);
    columns.back().values = set.read(kColumnPrefix + column.name, rows);
  }
  return columns;
}

Json score_ood(const Task& task, const SetArrays& main) {
  std::map<std::string, std::vector<Ranked>> scores;
  for (const SetArrays& set : {main, main.with_prefix(kOodPrefix)}) {
    set.for_each_chunk([&](Range rows) {
      const at::Tensor is_out = at::full({rows.size()}, set.prefix.empty() ? 0 : 1);
      for (const Column& column : task_columns(task, set, rows)) {
        if (column.direction == 0) continue;
        append_ranked(scores[column.name], column.values * column.direction, is_out);
      }
    });
  }
  Json result;
  for (auto& [name, rows] : scores) result[name] = score_detection(std::move(rows));
  return result;
}

bool has_scored_arrays(const Task& task, const SetArrays& set) {
  return !task.scored_arrays().empty() && set.has(task.scored_arrays()[0]);
}

std::pair<double, double> mean_and_largest(const Source& source) {
  double sum = 0;
  double largest = 0;
  for_each_chunk(source, [&](Range rows) {
    const at::Tensor values = source.read(rows);
    sum += values.sum(at::kDouble).item<double>();
    largest = std::max(largest, values.max().item<double>());
  });
  return {sum / static_cast<double>(source.n_rows()), largest};
}

/// How well each score finds the wrong rows. Where errors have a size, those are the worse half.
Json score_error_detection(std::map<std::string, std::vector<Ranked>> scores) {
  std::vector<float> errors = collect(scores.begin()->second, &Ranked::flag);
  const bool are_flags =
      std::ranges::all_of(errors, [](float error) { return error == 0 || error == 1; });
  const auto middle = errors.begin() + (std::ssize(errors) - 1) / 2;
  std::ranges::nth_element(errors, middle);
  const float limit = are_flags ? 0 : *middle;
  const auto n_wrong = std::ranges::count_if(errors, [&](float error) { return error > limit; });
  if (n_wrong == 0 || n_wrong == std::ssize(errors)) return {};
  Json result = {{"finds", are_flags ? "wrong rows" : "worse half"}};
  for (auto& [name, rows] : scores) {
    for (Ranked& row : rows) row.flag = row.flag > limit ? 1 : 0;
    result["auroc"][name] = score_detection(std::move(rows))["auroc"];
  }
  return result;
}

/// Adds that, and for the report's plots the columns of some rows, evenly spread.
void survey_rows(const Task& task, const SetArrays& main, bool has_labels, Json& summary) {
  constexpr int64_t kPlottedRows = 400;
  constexpr int64_t kRankedRows = 100'000;
  std::map<std::string, std::vector<Ranked>> scores;
  Json& plotted = summary["plotted_rows"];
  main.for_each_chunk([&](Range rows) {
    const auto spread = [&](const at::Tensor& values, int64_t n_most) {
      const int64_t stride = ceil_div(main.n_rows(), n_most);
      return values.slice(0, round_up(rows.begin, stride) - rows.begin, {}, stride);
    };
    Columns columns = task_columns(task, main, rows);
    std::erase_if(columns, [&](const Column& column) {
      static const std::regex wanted("(mean|label|lower|upper|deviation)(_0)?");
      return column.direction == 0 && !std::regex_match(column.name, wanted);
    });
    const at::Tensor errors = has_labels ? task.row_errors(main, rows) : at::Tensor();
    if (errors.defined()) columns.push_back({"error", errors});
    for (const Column& column : columns) {
      const at::Tensor values = spread(column.values, kPlottedRows).to(at::kDouble).contiguous();
      for (const double value : std::span(values.const_data_ptr<double>(), values.numel()))
        plotted[column.name].push_back(std::strtod(fmt::format("{:.6g}", value).c_str(), nullptr));
      if (!errors.defined() || column.direction == 0) continue;
      append_ranked(scores[column.name], spread(column.values, kRankedRows) * column.direction,
                    spread(errors, kRankedRows));
    }
  });
  for (auto& entry : scores)
    std::erase_if(entry.second, [](const Ranked& row) { return std::isnan(row.flag); });
  if (scores.empty() || scores.begin()->second.empty()) return;
  if (const Json detection = score_error_detection(std::move(scores)); !detection.is_null())
    summary["error_detection"] = detection;
}

/// Each size is scored on a few runs of samples that don't overlap. Every member gives as many.
Json score_by_samples(const Task& task, const SetArrays& main, int64_t n_members) {
  constexpr int64_t kMostRuns = 4;
  const Range rows{0, std::min(main[kTracedSamples].shape()[1], main.n_rows())};
  const at::Tensor samples =
      read_samples(main.store, kTracedSamples, rows).unflatten(0, {n_members, -1});
  const at::Tensor labels = main.read("labels", rows);
  Json result = {{"rows", rows.end}};
  for (int64_t n = 1; n < 2 * samples.size(1); n *= 2) {
    const int64_t size = std::min(n, samples.size(1));
    const int64_t n_runs = std::min(samples.size(1) / size, kMostRuns);
    Json means = Json::object();
    for (int64_t run = 0; run < n_runs; ++run) {
      const Json metrics =
          task.score_samples(samples.narrow(1, run * size, size).flatten(0, 1), labels);
      for (const auto& [name, value] : metrics.items())
        means[name] = means.value(name, 0.0) + value.get<double>() / static_cast<double>(n_runs);
    }
    for (const auto& [name, value] : means.items())
      result["metrics"][name].push_back({size, value});
  }
  return result;
}

}  // namespace

void add_plain_scores(const Json& scores, Json& summary) {
  summary["plain_metrics"] = scores["metrics"];
  if (scores.contains("curves")) summary["plain_curves"] = scores["curves"];
  if (scores.contains("intervals")) summary["intervals"]["plain"] = scores["intervals"]["sampled"];
}

Json score_results(const Task& task, const SetArrays& main, int64_t n_members) {
  Json summary = {{"metrics", Json::object()}};
  if (main.has("labels")) {
    summary.update(task.score(main, main["labels"]));
    if (const SetArrays plain = main.with_prefix(kPlainPrefix); has_scored_arrays(task, plain)) {
      add_plain_scores(task.score(plain, main["labels"]), summary);
    }
  }
  const auto [mean_error, largest_error] = mean_and_largest(main["standard_error"]);
  summary["convergence"] = {{"mean_standard_error", mean_error},
                            {"largest_standard_error", largest_error}};
  if (main.has("n_samples"))
    summary["convergence"]["mean_samples"] = mean_and_largest(main["n_samples"]).first;
  if (main.with_prefix(kOodPrefix).has("rows")) summary["ood"] = score_ood(task, main);
  task.conclude(main, summary);
  if (!task.has_independent_rows()) return summary;
  const bool is_scored = !summary["metrics"].empty();
  if (is_scored) summary["intervals"] = metric_intervals(task, main);
  survey_rows(task, main, is_scored, summary);
  if (is_scored && main.has(kTracedSamples))
    summary["by_samples"] = score_by_samples(task, main, n_members);
  return summary;
}

Columns read_columns(const Task& task, const SetArrays& set, Range rows) {
  Columns columns = task_columns(task, set, rows);
  if (set.has("epig")) columns.push_back({"epig", set.read("epig", rows), 1});
  columns.push_back({"standard_error", set.read("standard_error", rows)});
  if (set.has("n_samples")) columns.push_back({"n_samples", set.read("n_samples", rows)});
  return columns;
}

std::vector<Json> score_members(const Task& task, const SetArrays& main) {
  std::vector<Json> metrics;
  while (has_scored_arrays(task, main.with_prefix(member_prefix(metrics.size()))))
    metrics.push_back(
        task.score(main.with_prefix(member_prefix(metrics.size())), main["labels"])["metrics"]);
  return metrics;
}

}  // namespace dropcast
