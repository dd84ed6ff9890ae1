#include "results/report.h"

#include <boost/algorithm/string/replace.hpp>

#include "results/folder.h"
#include "results/html.h"
#include "results/pictures.h"
#include "results/progress.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using html::cell, html::curve_figure, html::object_table, html::page_start, html::section,
    html::table, html::Texts, html::tiles, html::title_of;
using Mark = Chart::Mark;

std::vector<std::array<double, 2>> points(const Json& rows, int y_column = 1,
                                          bool as_shares = false) {
  std::vector<std::array<double, 2>> result;
  double total = 0;
  for (const Json& row : rows)
    total += result.emplace_back(std::array<double, 2>{row.at(0), row.at(y_column)})[1];
  for (auto& point : result) point[1] /= as_shares ? std::max(total, 1.0) : 1;
  return result;
}

std::string charts(const Json& curves) {
  std::string html;
  for (const auto& [name, rows] : curves.items()) {
    html += name == "entropy" ? curve_figure(name, {{"right", Mark::kBars, points(rows, 1, true)},
                                                    {"wrong", Mark::kBars, points(rows, 2, true)}})
                              : curve_figure(name, {{"observed", Mark::kLine, points(rows)}});
  }
  return html.empty() ? "" : "<h2>Calibration and risk</h2><div class=charts>" + html + "</div>\n";
}

std::string metrics(const Json& summary) {
  if (summary.at("metrics").empty()) return "";
  Json columns = {{"Sampled", summary["metrics"]}};
  if (summary.contains("plain_metrics")) columns["Plain pass"] = summary["plain_metrics"];
  if (summary.contains("/calibration/metrics"_json_pointer))
    columns["Temperature-scaled"] = summary["calibration"]["metrics"];
  Texts heads{"Metric"};
  for (const auto& column : columns.items()) heads.push_back(column.key());
  std::vector<Texts> rows;
  for (const auto& [name, value] : summary["metrics"].items()) {
    if (value.is_structured()) continue;
    rows.push_back({title_of(name)});
    for (const Json& column : columns) rows.back().push_back(cell(column.value(name, Json())));
  }
  return section("Metrics",
                 summary.contains("plain_metrics") ? "The plain pass has dropout off." : "",
                 table(heads, rows));
}

std::string other_sets(const Json& summary) {
  std::string html;
  if (summary.contains("calibration")) {
    Json figures = summary["calibration"];
    figures.update(figures.value("conformal", Json::object()));
    html += section("Scaling and conformal prediction", "Fitted on the calibration set.",
                    tiles(figures));
  }
  if (!summary.contains("ood")) return html;
  Json rows = Json::array();
  for (const auto& [name, figures] : summary["ood"].items()) {
    rows.push_back({{"score", boost::replace_all_copy(name, "_", " ")}});
    rows.back().update(figures);
  }
  return html + section("Out of distribution", "How well each score picks out the second set.",
                        object_table(rows));
}

std::string uncertain_rows(const Json& listed, const ArrayStore& store) {
  const std::string score = listed.at("by");
  const std::vector<std::string> urls = thumbnail_urls(store);
  std::string html;
  for (size_t i = 0; i < std::min(urls.size(), listed.at("rows").size()); ++i) {
    const Json& row = listed["rows"][i];
    std::string caption = fmt::format(
        "<b>{}</b>", row.contains("name") ? cell(row["name"]) : "Row " + cell(row.at("row")));
    for (const std::string& key : {std::string("prediction"), std::string("label"), score}) {
      if (row.contains(key))
        caption +=
            fmt::format("<br>{} {}", title_of(key), cell(row.value(key + "_name", row[key])));
    }
    html += fmt::format(R"(<figure><img alt="" src="{}"><figcaption>{}</figcaption></figure>)",
                        urls[i], caption);
  }
  return section(
      "Most uncertain rows",
      fmt::format("Ranked by {}.", escape_markup(boost::replace_all_copy(score, "_", " "))),
      urls.empty() ? object_table(listed["rows"]) : "<div class=rows>" + html + "</div>\n");
}

std::string precision(const Json& summary) {
  if (!summary.contains("precision")) return {};
  const Json& precision = summary["precision"];
  std::string text = "The samples were computed in " + cell(precision.at("used"));
  if (precision.contains("why")) text += ", and not in fp16: " + cell(precision["why"]);
  if (!precision.contains("rounding")) return section("Precision", text + ".", "");
  return section("Precision",
                 fmt::format("{}. The most that {} moved a row's means, in Monte Carlo standard "
                             "errors, and its variances, as a share of them:",
                             text, precision.contains("why") ? "fp16" : "its rounding"),
                 tiles(precision["rounding"]));
}

std::string ranks(const Json& summary) {
  Json rows = Json::array();
  for (const Json& rank : summary.at("ranks")) {
    rows.push_back({{"rank", rank.at("rank")},
                    {"host", rank.at("host")},
                    {"device", rank.at("device")},
                    {"threads", rank.at("threads")}});
    for (const auto& [phase, seconds] : rank.at("seconds").items()) {
      rows.back()[phase] = fmt::format("{:.2f}", seconds.get<double>());
    }
  }
  return section("Time per rank",
                 "In seconds. Reading, transfers and writing overlap with compute.",
                 object_table(rows));
}

std::string title_of_run(const Json& settings) {
  if (!settings.value("title", "").empty()) return settings["title"];
  const Json& model = settings.at("model");
  if (model.is_array()) return fmt::format("An ensemble of {}", model.size());
  return std::filesystem::path(model.get<std::string>()).filename();
}

std::string members(const Json& summary) {
  if (!summary.contains("members")) return {};
  Json rows = Json::array();
  for (const Json& member : summary["members"]) {
    rows.push_back({{"model", member.at("model")}, {"sites", member.at("sites").size()}});
    for (const Json metrics = member.value("metrics", Json::object());
         const auto& [name, value] : metrics.items()) {
      if (!value.is_structured()) rows.back()[name] = value;
    }
  }
  return section("Members", "Each on its own samples. All other figures pool them.",
                 object_table(rows));
}

std::string page(const Json& summary, const ArrayStore& store) {
  const Json& settings = summary.at("settings");
  std::string html = page_start(escape_markup(title_of_run(settings))) +
                     fmt::format(
                         "<p>Monte Carlo dropout, task {}: {} rows, {} samples each, seed {}. {} "
                         "rank{}, {}.</p>\n",
                         cell(settings.at("task")), cell(summary.at("rows")),
                         cell(settings.at("samples")), cell(settings.at("seed")),
                         summary.at("ranks").size(), summary["ranks"].size() == 1 ? "" : "s",
                         duration_text(summary.at("seconds").at("steps")));
  for (const Json& warning : summary.value("warnings", Json::array()))
    html += fmt::format("<p><b>Warning:</b> {}.</p>\n", cell(warning));
  html += tiles(summary.at("metrics"), 6) + charts(summary.value("curves", Json::object())) +
          uncertain_rows(summary.at("most_uncertain"), store) + metrics(summary) + members(summary);
  html += section("Were there enough samples?",
                  "The Monte Carlo error of the means. Four times the samples halve it.",
                  tiles(summary.at("convergence")));
  html += precision(summary) + other_sets(summary);
  html += section("Sites",
                  fmt::format("Where the model draws. Norms with frozen statistics: {}.",
                              summary.at("frozen_norms").size()),
                  object_table(summary.at("sites")));
  return html + ranks(summary) +
         section("Versions", "", object_table(Json::array({summary.at("versions")}))) + "</html>\n";
}

}  // namespace

void write_report(const Json& summary, const ArrayStore& store) {
  write_atomically(store.folder() / "report.html", page(summary, store));
}

std::string rebuild_report(const std::filesystem::path& folder) {
  try {
    write_report(read_summary(folder), ArrayStore(folder));
  } catch (const Json::exception& error) {
    refuse("the summary.json in {} is damaged: {}", folder.string(), error.what());
  }
  return fmt::format("wrote {}\n", (folder / "report.html").string());
}

}  // namespace dropcast
