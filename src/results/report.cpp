#include "results/report.h"

#include <boost/algorithm/string/replace.hpp>

#include "results/folder.h"
#include "results/html.h"
#include "results/pictures.h"
#include "results/plots.h"
#include "results/progress.h"
#include "results/verdict.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using html::cell, html::figures, html::object_table, html::page_start, html::section, html::table,
    html::Texts, html::tiles, html::title_of;

std::string section_if_any(std::string_view title, std::string_view note, const std::string& body) {
  return body.empty() ? "" : section(title, note, body);
}

std::string with_reach(double value, double reach) {
  if (std::isnan(value)) return cell({});
  return cell(value) +
         (std::isnan(reach) ? "" : fmt::format("<span> &plusmn;&nbsp;{:.2g}</span>", reach));
}

std::string verdict_word(const Contrast& metric) {
  if (std::isnan(metric.difference_reach)) return {};
  return metric.verdict() == 0
             ? "no clear change"
             : fmt::format("<span class={0}>{0}</span>", metric.verdict() > 0 ? "better" : "worse");
}

std::string headlines(const Json& summary) {
  constexpr int kMostTiles = 4;
  std::string html;
  int n_tiles = 0;
  for (const auto& [name, value] : summary.at("metrics").items()) {
    if (value.is_structured() || name.starts_with("top_") || name == "log_likelihood" ||
        name == "adaptive_ece")
      continue;
    if (++n_tiles > kMostTiles) break;
    const Contrast metric(summary, name);
    html += fmt::format("<div>{}<b>{}</b>", title_of(name),
                        with_reach(metric.sampled, metric.sampled_reach));
    if (!std::isnan(metric.target))
      html += fmt::format("<small>target {:g}</small>", metric.target);
    if (!std::isnan(metric.plain))
      html += fmt::format("<small>plain {}</small><small>{}</small>",
                          with_reach(metric.plain, metric.plain_reach), verdict_word(metric));
    html += "</div>";
  }
  return "<div class=tiles>" + html + "</div>\n";
}

std::string metrics(const Json& summary) {
  if (summary.at("metrics").empty()) return "";
  const bool has_plain = summary.contains("plain_metrics");
  const Json scaled = summary.value("/calibration/metrics"_json_pointer, Json::object());
  Texts heads{"Metric", "Sampled"};
  if (has_plain) heads.insert(heads.end(), {"Plain pass", "Difference", ""});
  if (!scaled.empty()) heads.emplace_back("Temperature-scaled");
  std::vector<Texts> rows;
  for (const auto& [name, value] : summary["metrics"].items()) {
    if (value.is_structured()) continue;
    const Contrast metric(summary, name);
    Texts& row =
        rows.emplace_back(Texts{title_of(name), with_reach(metric.sampled, metric.sampled_reach)});
    if (has_plain) {
      row.insert(row.end(), {with_reach(metric.plain, metric.plain_reach),
                             with_reach(metric.sampled - metric.plain, metric.difference_reach),
                             verdict_word(metric)});
    }
    if (!scaled.empty()) row.push_back(cell(scaled.value(name, Json())));
  }
  return section("Metrics",
                 "With 95% intervals over the choice of rows. The plain pass has dropout off, and "
                 "the difference is paired.",
                 table(heads, rows));
}

std::string error_detection(const Json& summary) {
  if (!summary.contains("error_detection")) return {};
  const Json& found = summary["error_detection"];
  return fmt::format(
      "<p>How well each score picks out the {}, as AUROC. Chance is 0.5.</p>{}<p></p>",
      found.at("finds") == "worse half" ? "half of the rows with the larger errors"
                                        : "wrong predictions",
      tiles(found.at("auroc")));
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

std::string caption_of(const Json& row, const std::string& score, std::string_view between) {
  std::string caption = fmt::format(
      "<b>{}</b>", row.contains("name") ? cell(row["name"]) : "Row " + cell(row.at("row")));
  for (const std::string& key :
       {std::string("prediction"), std::string("label"), std::string("foreground_dice"), score}) {
    if (row.contains(key))
      caption +=
          fmt::format("{}{} {}", between, title_of(key), cell(row.value(key + "_name", row[key])));
  }
  return caption;
}

/// Each word is as dark as its entropy is among the largest.
std::string shaded_words(const Json& words, double largest) {
  std::string html;
  for (const Json& word : words) {
    const Json tag = word.value("prediction_name", word.value("prediction", Json("O")));
    // Tokenizers mark a blank with these.
    const std::string text = boost::replace_all_copy(
        boost::replace_all_copy(cell(word.at("word")), "\u0120", " "), "\u2581", " ");
    html += fmt::format(
        R"(<span class=word title="entropy {}" style="background:#e69f00{:02x}">{}{}</span>{})",
        cell(word.at("entropy")), std::lround(220 * word["entropy"].get<double>() / largest), text,
        tag == "O" ? "" : "<sub> " + cell(tag) + "</sub>",
        word.contains("prediction") ? " " : "<wbr>");
  }
  return html;
}

std::string uncertain_texts(const Json& rows, const std::string& score) {
  double largest = 1e-9;
  for (const Json& row : rows) {
    for (const Json& word : row.value("words", Json::array()))
      largest = std::max(largest, word.at("entropy").get<double>());
  }
  std::string html;
  for (const Json& row : rows) {
    Texts lines;
    if (!row.contains("words") || row.contains("target")) lines.push_back(cell(row.at("text")));
    if (row.contains("text_pair")) lines.push_back(cell(row["text_pair"]));
    if (row.contains("words")) lines.push_back(shaded_words(row["words"], largest));
    html += fmt::format("<figure><figcaption>{}</figcaption><p class=text>{}</p></figure>\n",
                        caption_of(row, score, " &middot; "), fmt::join(lines, "<br>"));
  }
  return html;
}

std::string uncertain_rows(const Json& summary, const ArrayStore& store) {
  const Json& rows = summary.at("most_uncertain").at("rows");
  const std::string score = summary["most_uncertain"].at("by");
  const bool are_cases = summary.at("settings").value("cases", false);
  std::string note =
      fmt::format("Ranked by {}.", escape_markup(boost::replace_all_copy(score, "_", " ")));
  if (!rows.empty() && rows[0].contains("text")) {
    if (rows[0].contains("words")) note += " The darker a word, the larger its entropy.";
    return section("Most uncertain texts", note, uncertain_texts(rows, score));
  }
  const std::vector<std::string> urls = thumbnail_urls(store);
  if (urls.empty()) return section("Most uncertain rows", note, object_table(rows));
  std::string html;
  for (size_t i = 0; i < std::min(urls.size(), rows.size()); ++i) {
    html += fmt::format(R"(<figure><img alt="" src="{}"><figcaption>{}</figcaption></figure>)",
                        urls[i], caption_of(rows[i], score, are_cases ? " &middot; " : "<br>"));
  }
  if (!are_cases)
    return section("Most uncertain rows", note, "<div class=rows>" + html + "</div>\n");
  note += fmt::format(
      " From left to right: the least certain slice, the prediction, {}and the entropy.",
      summary.at("metrics").empty() ? "" : "the labels, ");
  return section("Most uncertain cases", note, R"(<div class="rows wide">)" + html + "</div>\n");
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
  std::string html =
      page_start(escape_markup(title_of_run(settings))) +
      fmt::format("<p class=lead>{}</p>\n", escape_markup(verdict_sentence(summary))) +
      fmt::format(
          "<p>Monte Carlo dropout, task {}: {} rows, {} samples each, seed {}. {} "
          "rank{}, {}.</p>\n",
          cell(settings.at("task")), cell(summary.at("rows")), cell(settings.at("samples")),
          cell(settings.at("seed")), summary.at("ranks").size(),
          summary["ranks"].size() == 1 ? "" : "s",
          duration_text(summary.at("seconds").at("steps")));
  for (const Json& warning : summary.value("warnings", Json::array()))
    html += fmt::format("<p><b>Warning:</b> {}.</p>\n", cell(warning));
  html += headlines(summary) + section_if_any("Calibration and risk",
                                              "Bars and bands are 95% intervals.",
                                              figures(plot_curves(summary)));
  html += section_if_any("Uncertainty and errors", "",
                         error_detection(summary) + figures(plot_rows(summary)));
  html += section("Were there enough samples?",
                  "The Monte Carlo error of the means. Four times the samples halve it.",
                  tiles(summary.at("convergence")) + "<p></p>" + figures(plot_by_samples(summary)));
  html += uncertain_rows(summary, store) + metrics(summary) +
          section_if_any("Confusion", "A line for each label, and a column for each prediction.",
                         confusion_table(summary)) +
          members(summary);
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
