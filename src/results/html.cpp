#include "results/html.h"

#include <boost/algorithm/string/replace.hpp>

#include "support/errors.h"

namespace dropcast::html {
namespace {

constexpr std::string_view kStyle = R"(
body{font:15px/1.5 system-ui,sans-serif;color:#222;background:#fff;max-width:1040px;margin:0 auto;padding:24px 18px 60px}
h1{font-size:26px;margin:0;overflow-wrap:anywhere}h2{font-size:18px;margin:34px 0 10px;padding-top:12px;border-top:1px solid #ddd}
p{margin:6px 0;color:#555;overflow-wrap:anywhere}
.tiles,.charts,.rows{display:grid;gap:12px}
.tiles{grid-template-columns:repeat(auto-fit,minmax(152px,1fr));margin-top:18px}
.tiles div{background:#f3f6f9;border-radius:6px;padding:10px 14px;color:#555}.tiles b{display:block;font-size:25px;color:#111}
.charts{grid-template-columns:repeat(auto-fill,minmax(min(300px,100%),1fr));gap:20px}
figure{margin:0}figcaption{font-size:13px;color:#555;overflow-wrap:anywhere}svg{width:100%;max-width:520px;height:auto}
.rows{grid-template-columns:repeat(auto-fill,minmax(112px,1fr))}.rows img{width:100%;image-rendering:pixelated;border-radius:4px}
.rows.wide{grid-template-columns:repeat(auto-fill,minmax(min(440px,100%),1fr))}
.lead{font-size:19px;color:#111;margin:12px 0}.tiles small{display:block;font-size:13px}.tiles b span{font-size:14px;font-weight:400;color:#555}
.better{color:#00694d;font-weight:600}.worse{color:#b03f00;font-weight:600}
.text{color:#111;margin:2px 0 12px;line-height:1.8}.word{padding:2px;border-radius:3px}.word sub{color:#004a75;font-size:10px}
.matrix td,.matrix th{padding:3px 9px;text-align:center;border:0}
.scroll{overflow-x:auto}table{border-collapse:collapse;font-variant-numeric:tabular-nums}
th,td{padding:4px 0 4px 22px;text-align:right;white-space:nowrap}th{border-bottom:1px solid #444;font-weight:600}
td{border-bottom:1px solid #eee}th:first-child,td:first-child{text-align:left;padding-left:0}
)";

struct CurveKind {
  std::string x_label;
  std::string y_label;
  std::string caption;
  bool has_diagonal = false;
};

const std::map<std::string, CurveKind> kCurveKinds = {
    {"reliability",
     {"Confidence", "Accuracy",
      "<b>Reliability.</b> Points below the diagonal are overconfident. 15 bins of equal width.",
      true}},
    {"interval_coverage",
     {"Nominal coverage", "Observed coverage",
      "<b>Reliability.</b> Below the diagonal, the central intervals are too narrow.", true}},
    {"risk_coverage",
     {"Coverage", "Error rate",
      "<b>Risk and coverage.</b> The error rate among the most confident predictions."}},
    {"f1_coverage",
     {"Share of questions answered", "F1",
      "<b>Setting uncertain questions aside.</b> F1 among the most confident answers."}},
    {"dice_retention",
     {"Share of pixels kept", "Foreground Dice",
      "<b>Correcting the least certain pixels.</b> Dice if only the most certain are kept, and the "
      "others are put right."}},
    {"entropy",
     {"Predictive entropy (nats)", "Share of group",
      "<b>Uncertainty of right and wrong answers.</b> The wrong ones should lie further right."}}};

}  // namespace

std::string page_start(const std::string& title) {
  return fmt::format(
      "<!doctype html><html lang=en><meta charset=utf-8>"
      "<meta name=viewport content=\"width=device-width,initial-scale=1\">"
      "<title>{0}: dropcast report</title><style>{1}</style>\n<h1>{0}</h1>",
      title, kStyle);
}

std::string plain_title_of(const std::string& key) {
  static const std::map<std::string, std::string> titles = {
      {"nll", "NLL"},
      {"ece", "ECE"},
      {"adaptive_ece", "Adaptive ECE"},
      {"aurc", "AURC"},
      {"augrc", "AUGRC"},
      {"miou", "mIoU"},
      {"entity_f1", "Entity F1"},
      {"foreground_dice", "Foreground Dice"},
      {"dice_retention_area", "Dice retention area"},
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
  return title;
}

std::string title_of(const std::string& key) { return escape_markup(plain_title_of(key)); }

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

std::string tiles(const Json& figures) {
  std::string html;
  for (const auto& [name, value] : figures.items()) {
    if (value.is_structured()) continue;
    html += fmt::format("<div>{}<b>{}</b></div>", title_of(name), cell(value));
  }
  return "<div class=tiles>" + html + "</div>\n";
}

std::string section(std::string_view title, std::string_view note, const std::string& body) {
  return fmt::format("<h2>{}</h2><p>{}</p>\n{}", title, note, body);
}

std::string curve_figure(const std::string& name, std::vector<Chart::Series> series) {
  if (!kCurveKinds.contains(name)) return {};
  const CurveKind& kind = kCurveKinds.at(name);
  if (kind.has_diagonal) {
    for (Chart::Series& line : series) line.mark = Chart::Mark::kDots;
    series.insert(series.begin(), {"calibrated", Chart::Mark::kGuide, {{0, 0}, {1, 1}}});
  }
  return figure({kind.x_label, kind.y_label, series, {}, false, name != "dice_retention"},
                kind.caption);
}

std::string figure(const Chart& chart, std::string_view caption) {
  return fmt::format("<figure>{}<figcaption>{}</figcaption></figure>\n", chart.svg(), caption);
}

std::string figures(const std::string& html) {
  return html.empty() ? "" : "<div class=charts>" + html + "</div>\n";
}

}  // namespace dropcast::html
