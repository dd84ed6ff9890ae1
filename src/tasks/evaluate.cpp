#include "tasks/evaluate.h"

#include <queue>

#include "data/dataset.h"
#include "tasks/ranking.h"

namespace dropcast {
namespace {

Json score_ood(const Task& task, const SetArrays& main) {
  std::map<std::string, std::vector<Ranked>> scores;
  for (const SetArrays& set : {main, main.with_prefix(kOodPrefix)}) {
    for_each_row_chunk(set, [&](Range rows) {
      const at::Tensor is_out = at::full({rows.size()}, set.prefix.empty() ? 0 : 1);
      for (const Column& column : task.columns(set, rows)) {
        if (column.direction == 0) continue;
        append_ranked(scores[column.name], column.values * column.direction, is_out);
      }
    });
  }
  Json result;
  for (auto& [name, rows] : scores) result[name] = score_detection(std::move(rows));
  return result;
}

Json describe_errors(const SetArrays& set) {
  double sum = 0;
  double largest = 0;
  for_each_chunk(set["standard_error"], [&](Range rows) {
    const at::Tensor errors = set.read("standard_error", rows);
    sum += errors.sum(at::kDouble).item<double>();
    largest = std::max(largest, errors.max().item<double>());
  });
  return {{"mean_standard_error", sum / static_cast<double>(set.n_rows())},
          {"largest_standard_error", largest}};
}

}  // namespace

Json evaluate(const Task& task, ArrayStore& store) {
  const SetArrays main{store, ""};
  Json summary = {{"metrics", Json::object()}};
  if (main.has("labels")) {
    summary.update(task.score(main, main["labels"]));
    if (const SetArrays plain = main.with_prefix(kPlainPrefix); plain.has("mean")) {
      summary["plain_metrics"] = task.score(plain, main["labels"])["metrics"];
    }
  }
  summary["convergence"] = describe_errors(main);
  if (main.with_prefix(kOodPrefix).has("rows")) summary["ood"] = score_ood(task, main);
  task.conclude(main, summary);
  return summary;
}

Columns read_columns(const Task& task, const SetArrays& set, Range rows) {
  Columns columns = task.columns(set, rows);
  columns.push_back({"standard_error", set.read("standard_error", rows)});
  if (set.has("n_samples")) columns.push_back({"n_samples", set.read("n_samples", rows)});
  return columns;
}

void for_each_row_chunk(const SetArrays& set, const std::function<void(Range)>& visit) {
  for_each_chunk(set["mean"], visit);
}

Shape find_most_uncertain(const Task& task, const SetArrays& set, const std::string& score,
                          int64_t n) {
  // The top of the heap is the most certain row kept so far, the later one of a tie.
  std::priority_queue<std::pair<double, int64_t>> kept;
  for_each_row_chunk(set, [&](Range rows) {
    const Columns columns = task.columns(set, rows);
    const Column& column = *std::ranges::find(columns, score, &Column::name);
    const at::Tensor certainty = column.values.to(at::kDouble) * -column.direction;
    const auto values = certainty.accessor<double, 1>();
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (std::ssize(kept) == n && values[i] >= kept.top().first) continue;
      kept.emplace(values[i], rows.begin + i);
      if (std::ssize(kept) > n) kept.pop();
    }
  });
  Shape positions(kept.size());
  for (; !kept.empty(); kept.pop()) positions[kept.size() - 1] = kept.top().second;
  return positions;
}

}  // namespace dropcast
