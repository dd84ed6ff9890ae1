#include "results/report.h"

#include <boost/algorithm/string/replace.hpp>

#include "results/chart.h"
#include "results/folder.h"
#include "results/pictures.h"
#include "results/progress.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using Texts = std::vector<std::string>;
using Mark = Chart::Mark;

constexpr std::string_view kStyle = R"(
body{font:15px/1.5 system-ui,sans-serif;color:#222;background:#fff;max-width:1040px;margin:0 auto;padding:24px 18px 60px}
h1{font-size:26px;margin:0;overflow-wrap:anywhere}h2{font-size:18px;margin:34px 0 10px;padding-top:12px;border-top:1px solid #ddd}
p{margin:6px 0;color:#555;overflow-wrap:anywhere}
.tiles,.charts,.rows{display:grid;gap:12px}
.tiles{grid-template-columns:repeat(auto-fit,minmax(140px,1fr));margin-top:18px}
.tiles div{background:#f3f6f9;border-radius:6px;padding:10px 14px;color:#555}.tiles b{display:block;font-size:25px;color:#111}
.charts{grid-template-columns:repeat(auto-fit,minmax(min(300px,100%),1fr));gap:20px}
figure{margin:0}figcaption{font-size:13px;color:#555;overflow-wrap:anywhere}svg{width:100%;max-width:520px;height:auto}
.rows{grid-template-columns:repeat(auto-fill,minmax(112px,1fr))}.rows img{width:100%;image-rendering:pixelated;border-radius:4px}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 0 4px 22px;text-align:right;white-space:nowrap}th{border-bottom:1px solid #444;font-weight:600}
td{border-bottom:1px solid #eee}th:first-child,td:first-child{text-align:left;padding-left:0}
)";

/// "mutual_information" as "Mutual information".
std::string title_of(const std::string& key) {
  static const std::map<std::string, std::string> titles = {
      {"nll", "NLL"},
      {"ece", "ECE"},
      {"adaptive_ece", "Adaptive ECE"},
      {"aurc", "AURC"},
      {"augrc", "AUGRC"},
      {"miou", "mIoU"},
      {"rmse", "RMSE"},
      {"mae", "MAE"},
      {"auroc", "AUROC"},
      {"aupr", "AUPR"},
      {"fpr95", "FPR95"},
      {"gpu", "GPU"},
      {"mpi", "MPI"},
      {"libtorch", "LibTorch"},
      {"share_may_flip", "Share that may still flip"},
      {"risk_at_80_coverage", "Risk at 80% coverage"}};
  if (titles.contains(key)) return titles.at(key);
  std::string title = boost::replace_all_copy(key, "_", " ");
  if (!title.empty())
    title[0] = static_cast<char>(std::toupper(static_cast<unsigned char>(title[0])));
  return escape_markup(title);
}

/// All that comes from the summary goes through here, so it is escaped.
std::string cell(const Json& value) {
  if (value.is_number_float()) return fmt::format("{:#.4g}", value.get<double>());
  if (value.is_null()) return "&ndash;";
  return escape_markup(value.is_string() ? value.get<std::string>() : value.dump());
}

std::string table(const Texts& heads, const std::vector<Texts>& rows) {
  std::string html = fmt::format("<div class=scroll><table><tr><th>{}", fmt::join(heads, "<th>"));
  for (const Texts& row : rows) html += fmt::format("\n<tr><td>{}", fmt::join(row, "<td>"));
  return html + "</table></div>\n";
}

/// One line for each object, with the first one's keys as the columns.
std::string object_table(const Json& objects) {
  if (objects.empty()) return "<p>None.</p>";
  Texts heads;
  std::vector<Texts> rows(objects.size());
  for (const auto& entry : objects[0].items()) {
    heads.push_back(title_of(entry.key()));
    for (size_t i = 0; i < rows.size(); ++i)
      rows[i].push_back(cell(objects[i].value(entry.key(), Json())));
  }
  return table(heads, rows);
}

std::string tiles(const Json& figures, size_t n_most = 8) {
  std::string html;
  for (const auto& [name, value] : figures.items()) {
    if (value.is_structured() || n_most == 0) continue;
    html += fmt::format("<div>{}<b>{}</b></div>", title_of(name), cell(value));
    --n_most;
  }
  return "<div class=tiles>" + html + "</div>\n";
}

std::string section(std::string_view title, std::string_view note, const std::string& body) {
  return fmt::format("<h2>{}</h2><p>{}</p>\n{}", title, note, body);
}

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
  const Chart::Series diagonal{"calibrated", Mark::kGuide, {{0, 0}, {1, 1}}};
  std::string html;
  const auto add = [&](const Chart& chart, std::string_view caption) {
    html += fmt::format("<figure>{}<figcaption>{}</figcaption></figure>\n", chart.svg(), caption);
  };
  for (const auto& [name, rows] : curves.items()) {
    if (name == "reliability") {
      add({"Confidence", "Accuracy", {diagonal, {"observed", Mark::kDots, points(rows)}}, {}},
          "<b>Reliability.</b> Points below the diagonal are overconfident. 15 bins of equal "
          "width.");
    } else if (name == "interval_coverage") {
      add({"Nominal coverage",
           "Observed coverage",
           {diagonal, {"observed", Mark::kDots, points(rows)}},
           {}},
          "<b>Reliability.</b> Below the diagonal, the central intervals are too narrow.");
    } else if (name == "risk_coverage") {
      add({"Coverage", "Error rate", {{"", Mark::kLine, points(rows)}}, {}},
          "<b>Risk and coverage.</b> The error rate among the most confident predictions.");
    } else if (name == "f1_coverage") {
      add({"Share of questions answered", "F1", {{"", Mark::kLine, points(rows)}}, {}},
          "<b>Setting uncertain questions aside.</b> F1 among the most confident answers.");
    } else if (name == "entropy") {
      add({"Predictive entropy (nats)",
           "Share of group",
           {{"right", Mark::kBars, points(rows, 1, true)},
            {"wrong", Mark::kBars, points(rows, 2, true)}},
           {}},
          "<b>Uncertainty of right and wrong answers.</b> The wrong ones should lie further "
          "right.");
    }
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

std::string page(const Json& summary, const ArrayStore& store) {
  const Json& settings = summary.at("settings");
  const std::string model =
      cell(std::filesystem::path(settings.at("model").get<std::string>()).filename());
  std::string html = fmt::format(
      "<!doctype html><html lang=en><meta charset=utf-8>"
      "<meta name=viewport content=\"width=device-width,initial-scale=1\">"
      "<title>{0}: dropcast report</title><style>{1}</style>\n<h1>{0}</h1>"
      "<p>Monte Carlo dropout, task {2}: {3} rows, {4} samples each, seed {5}. {6} rank{7}, "
      "{8}.</p>\n",
      model, kStyle, cell(settings.at("task")), cell(summary.at("rows")),
      cell(settings.at("samples")), cell(settings.at("seed")), summary.at("ranks").size(),
      summary["ranks"].size() == 1 ? "" : "s", duration_text(summary.at("seconds").at("steps")));
  html += tiles(summary.at("metrics"), 6) + charts(summary.value("curves", Json::object())) +
          uncertain_rows(summary.at("most_uncertain"), store) + metrics(summary);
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
