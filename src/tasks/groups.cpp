#include "tasks/groups.h"

#include <boost/math/distributions/students_t.hpp>

#include "random/philox.h"

namespace dropcast {
namespace {

/// Some rows of an array, in rising order.
class PickedRows final : public Source {
 public:
  PickedRows(const Source& whole, Shape rows)
      : whole_(whole),
        rows_(std::move(rows)),
        shape_(with_rows(std::ssize(rows_), whole.row_shape())) {}

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return whole_.dtype(); }
  std::string digest() const override { return {}; }

  at::Tensor read(Range rows) const override {
    const int64_t n_at_once = ceil_div(1 << 16, c10::multiply_integers(row_shape()));
    const auto end = rows_.begin() + rows.end;
    Tensors pieces;
    for (auto first = rows_.begin() + rows.begin; first != end;) {
      const auto next = std::lower_bound(first, end, *first + n_at_once);
      pieces.push_back(whole_.read({*first, next[-1] + 1})
                           .index_select(0, at::tensor(Shape(first, next)) - *first));
      first = next;
    }
    return pieces.size() == 1 ? pieces[0] : at::cat(pieces);
  }

 private:
  const Source& whole_;
  Shape rows_;
  Shape shape_;
};

/// One row of each block is in each group. Which differs from block to block, so that no order of
/// the rows shows in the groups.
int64_t group_of(int64_t row, int64_t n_groups) {
  const int64_t turn = philox({static_cast<uint32_t>(row / n_groups), 0, 0, 0}, {}).w0 % n_groups;
  return (row + n_groups - turn) % n_groups;
}

/// Puts into `store` those rows of what the task scores. They are copied if they `are_few`.
void pick_scored(const Task& task, const SetArrays& set, const Shape& rows, bool are_few,
                 ArrayStore& store) {
  const auto pick = [&](const std::string& name, const SetArrays& from) {
    if (!from.has(name)) return;
    auto picked = std::make_unique<PickedRows>(from[name], rows);
    if (are_few) {
      store.hold(name, picked->read({0, picked->n_rows()}));
    } else {
      store.hold(name, std::move(picked));
    }
  };
  for (const std::string& name : task.arrays_read(true)) pick(name, set);
  for (const char* name : {"labels", "rows"}) pick(name, set.with_prefix(""));
}

std::vector<Json> score_groups(const Task& task, const SetArrays& set, int64_t n_groups,
                               bool leaves_out) {
  const int64_t n_rows = set.with_prefix("")[set.store.has("rows") ? "rows" : "labels"].n_rows();
  Shape groups(n_rows);
  for (int64_t row = 0; row < n_rows; ++row) groups[row] = group_of(row, n_groups);
  std::vector<Json> scores;
  for (int64_t group = 0; group < n_groups; ++group) {
    Shape rows;
    for (int64_t row = 0; row < n_rows; ++row) {
      if ((groups[row] == group) != leaves_out) rows.push_back(row);
    }
    ArrayStore own;
    pick_scored(task, set, rows, false, own);
    scores.push_back(task.score({own, ""}, own[own.has("labels") ? "labels" : "rows"])["metrics"]);
  }
  return scores;
}

/// Without those that a group lacks.
std::vector<double> numbers_of(const std::string& name, const std::vector<Json>& scores,
                               const std::vector<Json>& less) {
  std::vector<double> numbers(scores.size());
  for (size_t i = 0; i < scores.size(); ++i)
    numbers[i] = number_in(scores[i], name) - (less.empty() ? 0 : number_in(less[i], name));
  std::erase_if(numbers, [](double x) { return !std::isfinite(x); });
  return numbers;
}

}  // namespace

double number_in(const Json& metrics, const std::string& name) {
  return metrics.value(name, Json()).is_number() ? metrics[name].get<double>() : NAN;
}

std::vector<Json> score_without_groups(const Task& task, const SetArrays& set, int64_t n_groups) {
  return score_groups(task, set, n_groups, true);
}

double interval_reach(double standard_error, size_t n) {
  if (n < 2) return NAN;
  return standard_error * quantile(boost::math::students_t(static_cast<double>(n - 1)), 0.975);
}

// A jackknife scores nearly all rows once for each group, so it is for small sets. Large ones
// have groups that are large enough to be scored on their own, and need not have all of their rows
// there.
Json metric_intervals(const Task& task, const SetArrays& main) {
  constexpr int64_t kGroups = 20;
  constexpr int64_t kFewValues = 1 << 19;
  const int64_t n_values = task.n_judged();
  const int64_t n_rows =
      std::min(main.n_rows(), std::clamp<int64_t>(kFewValues / n_values, 200, 20'000));
  if (n_rows < 2) return Json::object();
  const bool leaves_out = n_rows < 1000 && n_rows * n_values < 20'000;
  Shape rows(n_rows);
  for (int64_t i = 0; i < n_rows; ++i) rows[i] = i * main.n_rows() / n_rows;
  const auto score = [&](const SetArrays& set) {
    ArrayStore some;
    pick_scored(task, set, rows, n_rows * n_values <= kFewValues, some);
    return score_groups(task, {some, ""}, std::min(kGroups, n_rows), leaves_out);
  };
  const auto reaches = [&](const std::vector<Json>& scores, const std::vector<Json>& less) {
    Json all = Json::object();
    for (const Json& group : scores) {
      for (const auto& entry : group.items()) {
        if (all.contains(entry.key())) continue;
        const std::vector<double> numbers = numbers_of(entry.key(), scores, less);
        if (numbers.size() < 2) continue;
        const auto n = static_cast<double>(numbers.size());
        const double share = static_cast<double>(n_rows) / static_cast<double>(main.n_rows());
        const double error = at::tensor(numbers).std().item<double>() * (leaves_out ? n - 1 : 1) *
                             std::sqrt(share / n);
        all[entry.key()] = interval_reach(error, numbers.size());
      }
    }
    return all;
  };
  const std::vector<Json> sampled = score(main);
  Json intervals = {{"sampled", reaches(sampled, {})}};
  const SetArrays plain_set = main.with_prefix(kPlainPrefix);
  if (std::ranges::none_of(task.arrays_read(true), std::bind_front(&SetArrays::has, &plain_set)))
    return intervals;
  const std::vector<Json> plain = score(plain_set);
  intervals["plain"] = reaches(plain, {});
  intervals["difference"] = reaches(sampled, plain);
  return intervals;
}

}  // namespace dropcast
