#include "results/comparison.h"

#include <boost/algorithm/string.hpp>
#include <numeric>

#include "support/errors.h"
#include "tasks/groups.h"

namespace dropcast {
namespace {

using Runs = std::vector<const StoredRun*>;

Method read_method(const std::string& operand) {
  // A name may have an "=", as in p=0.1, and so may a folder.
  size_t sign = operand.find('=');
  std::vector<std::string> folders;
  for (size_t next = sign; next != std::string::npos; next = operand.find('=', next + 1)) {
    sign = next;
    const std::string rest = operand.substr(sign + 1);
    folders = {rest};
    if (!std::filesystem::is_directory(rest)) boost::split(folders, rest, boost::is_any_of(","));
    if (std::filesystem::is_directory(folders[0])) break;
  }
  if (sign == 0 || folders.empty()) refuse("compare takes NAME=DIR,DIR..., not {:?}", operand);
  std::erase(folders, "");
  if (folders.empty()) refuse("{:?} names no folder", operand);
  std::set<std::filesystem::path> seen;
  for (const std::string& folder : folders) {
    if (!seen.insert(std::filesystem::weakly_canonical(folder)).second)
      refuse("{:?} names {} twice, which would make its error look smaller",
             operand.substr(0, sign), folder);
  }
  return {operand.substr(0, sign), {folders.begin(), folders.end()}};
}

Average average_of(const Runs& runs, const std::string& metric) {
  return Average::of(collect(runs, [&](const StoredRun* run) { return run->metric(metric); }));
}

/// On one set of rows, by a jackknife over them. Where a method has several runs, their spread adds
/// to that.
double reach_over_rows(const Runs& mine, const Runs& theirs, const std::string& metric) {
  std::vector<double> differences(mine[0]->metric_without_groups(metric).size());
  double variance = 0;
  for (const Runs* runs : {&mine, &theirs}) {
    const double weight = (runs == &mine ? 1.0 : -1.0) / static_cast<double>(runs->size());
    for (const StoredRun* run : *runs) {
      const std::vector<double> values = run->metric_without_groups(metric);
      if (values.size() != differences.size()) return NAN;
      for (size_t i = 0; i < values.size(); ++i) differences[i] += weight * values[i];
    }
    if (runs->size() > 1) variance += std::pow(average_of(*runs, metric).standard_error, 2);
  }
  const double error =
      Average::of(differences).standard_error * (static_cast<double>(differences.size()) - 1);
  return interval_reach(std::sqrt(variance + error * error), differences.size());
}

void add_differences(const Method& method, const Method& other, Comparison& comparison) {
  std::map<std::string, std::pair<Runs, Runs>> splits;
  for (const StoredRun& run : method.runs) splits[run.rows_key()].first.push_back(&run);
  for (const StoredRun& run : other.runs) splits[run.rows_key()].second.push_back(&run);
  std::erase_if(splits, [](const auto& split) {
    return split.second.first.empty() || split.second.second.empty();
  });
  for (const std::string& metric : comparison.metrics) {
    const Average average = Average::of(collect(splits, [&](const auto& split) {
      return average_of(split.second.first, metric).mean -
             average_of(split.second.second, metric).mean;
    }));
    if (std::isnan(average.mean)) continue;
    const auto& [mine, theirs] = splits.begin()->second;
    const bool has_splits = splits.size() > 1;
    comparison.differences.push_back({method.name, other.name, metric, average.mean,
                                      has_splits
                                          ? interval_reach(average.standard_error, splits.size())
                                          : reach_over_rows(mine, theirs, metric),
                                      has_splits ? fmt::format("{} splits", splits.size())
                                                 : fmt::format("{} rows", mine[0]->n_rows())});
  }
}

}  // namespace

Average Average::of(const std::vector<double>& numbers) {
  const auto n = static_cast<double>(numbers.size());
  const double mean = std::accumulate(numbers.begin(), numbers.end(), 0.0) / n;
  double squares = 0;
  for (const double number : numbers) squares += (number - mean) * (number - mean);
  return {mean, n > 1 ? std::sqrt(squares / (n - 1) / n) : NAN};
}

Comparison::Comparison(const std::vector<std::string>& operands)
    : methods(collect(operands, read_method)) {
  const Json& task = methods[0].runs[0].summary().at("settings").at("task");
  for (const Method& method : methods) {
    if (std::ranges::count(methods, method.name, &Method::name) > 1)
      refuse("two methods are named {:?}. Give one's runs together, with commas between them",
             method.name);
    for (const StoredRun& run : method.runs) {
      if (const Json& own = run.summary().at("settings").at("task"); own != task)
        refuse("a run of {:?} has the task {}, and the first run {}", method.name, own.dump(),
               task.dump());
      for (const auto& [name, value] : run.summary()["metrics"].items()) {
        if (value.is_number() && std::ranges::count(metrics, name) == 0) metrics.push_back(name);
      }
    }
  }
  for (size_t first = 0; first < methods.size(); ++first) {
    for (size_t i = first + 1; i < methods.size(); ++i)
      add_differences(methods[i], methods[first], *this);
  }
}

Average Comparison::average(const Method& method, const std::string& metric) {
  return Average::of(
      collect(method.runs, [&](const StoredRun& run) { return run.metric(metric); }));
}

// The runs' points are pooled in bins along x, by their counts if they have any.
std::vector<std::array<double, 2>> Comparison::curve(const Method& method,
                                                     const std::string& name) {
  const int n_bins = name == "reliability" ? 15 : 50;
  std::map<int, std::array<double, 3>> bins;
  for (const StoredRun& run : method.runs) {
    for (const Json& point :
         run.summary().value(Json::json_pointer("/curves/" + name), Json::array())) {
      const double x = point.at(0);
      const double weight = name == "reliability" ? point.at(2).get<double>() : 1;
      auto& [xs, ys, weights] = bins[std::min(static_cast<int>(x * n_bins), n_bins - 1)];
      xs += weight * x;
      ys += weight * point.at(1).get<double>();
      weights += weight;
    }
  }
  return collect(bins, [](const auto& bin) {
    return std::array{bin.second[0] / bin.second[2], bin.second[1] / bin.second[2]};
  });
}

}  // namespace dropcast
