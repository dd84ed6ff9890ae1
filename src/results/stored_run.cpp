#include "results/stored_run.h"

#include "results/folder.h"
#include "support/errors.h"
#include "tasks/groups.h"

namespace dropcast {
namespace {

/// The run's task, as far as it scores stored arrays.
std::unique_ptr<Task> task_of(const Json& summary, const ArrayStore& store) {
  const Json& given = summary.at("settings");
  Settings settings;
  settings.task.name = given.at("task");
  settings.task.top_k = given.at("top_k");
  settings.task.coverage = given.at("coverage");
  settings.task.multi_label = summary.value("multi_label", false);
  settings.task.class_name_list = summary.value("class_names", Json::array());
  if (store.has("log_likelihood")) settings.task.noise_precision = 1;
  Analysis model;
  model.outputs = {{"mean", store["mean"].row_shape().vec()}};
  return make_task(settings, model);
}

}  // namespace

StoredRun::StoredRun(std::filesystem::path folder)
    : folder_(std::move(folder)), summary_(read_summary(folder_)) {
  if (summary_.value("metrics", Json()).empty())
    refuse("{} has no metrics to compare. Run it with --labels and a --task", folder_.string());
}

double StoredRun::metric(const std::string& name) const {
  return number_in(summary_["metrics"], name);
}

std::string StoredRun::rows_key() const {
  const auto of_main_set = [](const std::string& all) { return all.substr(0, all.find(';')); };
  std::string input = of_main_set(summary_.at("identity").at("input"));
  // The digest of a stream's rows is apart from that of files, which has no brackets.
  if (input.find('[') == std::string::npos) return input;
  return input + of_main_set(summary_.value("images_done", folder_.string()));
}

std::vector<Json> StoredRun::score_without_groups() const {
  constexpr int64_t kValuesInAll = 20'000'000;
  ArrayStore store(folder_);
  if (summary_.at("settings").at("task") == "qa" || !store.has("mean") || !store.has("labels") ||
      n_rows() < 2)
    return {};
  const std::unique_ptr<Task> task = task_of(summary_, store);
  const int64_t n_groups = std::min(
      n_rows(),
      std::clamp<int64_t>(kValuesInAll / c10::multiply_integers(store["mean"].shape()), 20, 200));
  return dropcast::score_without_groups(*task, {store, ""}, n_groups);
}

std::vector<double> StoredRun::metric_without_groups(const std::string& name) const {
  // With --keep, a regression may have lost arrays that its metrics came from.
  const bool is_whole = summary_.at("settings").value("keep", Json::array()).empty() ||
                        summary_["settings"].at("task") != "regression";
  if (!without_groups_) without_groups_ = is_whole ? score_without_groups() : std::vector<Json>();
  return collect(*without_groups_, [&](const Json& metrics) { return number_in(metrics, name); });
}

}  // namespace dropcast
