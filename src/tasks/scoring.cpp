#include "tasks/scoring.h"

#include "data/dataset.h"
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

}  // namespace

void add_plain_scores(const Json& scores, Json& summary) {
  summary["plain_metrics"] = scores["metrics"];
  if (scores.contains("curves")) summary["plain_curves"] = scores["curves"];
}

Json score_results(const Task& task, const SetArrays& main) {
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
