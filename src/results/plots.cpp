#include "results/plots.h"

#include <numeric>

#include "results/html.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using Points = std::vector<std::array<double, 2>>;
using enum Chart::Mark;

double as_number(const Json& value) { return value.is_number() ? value.get<double>() : NAN; }

Points points_of(const Json& rows, int y_column = 1) {
  return collect(rows, [&](const Json& row) {
    return std::array{as_number(row.at(0)), as_number(row.at(y_column))};
  });
}

Points as_shares(Points points) {
  double total = 0;
  for (const auto& point : points) total += point[1];
  for (auto& point : points) point[1] /= std::max(total, 1.0);
  return points;
}

/// Wilson's 95% interval for a share among `n`.
std::array<double, 2> share_bounds(double share, double n) {
  constexpr double kSquaredZ = 1.96 * 1.96;
  const double centre = (share * n + kSquaredZ / 2) / (n + kSquaredZ);
  const double reach =
      std::sqrt(kSquaredZ * (n * share * (1 - share) + kSquaredZ / 4)) / (n + kSquaredZ);
  return {centre - reach, centre + reach};
}

/// The tokens or pixels of one row are no independent trials, so their curves get no bounds.
Chart::Series curve_of(const std::string& label, const std::string& name, const Json& curves,
                       double n_rows) {
  Chart::Series series{label, kLine, points_of(curves[name])};
  double n_units = 0;
  for (const Json& bin : curves.value("reliability", Json::array()))
    n_units += bin.at(2).get<double>();
  if (n_units > n_rows) return series;
  for (const Json& point : curves[name]) {
    if (name == "reliability") series.bounds.push_back(share_bounds(point[1], point[2]));
    if (name == "risk_coverage")
      series.bounds.push_back(share_bounds(point[1], n_units * point[0].get<double>()));
    if (name == "interval_coverage") series.bounds.push_back(share_bounds(point[1], n_rows));
  }
  return series;
}

Points bin_counts(const Json& reliability) {
  constexpr int kBins = 15;
  Points bars(kBins);
  for (int i = 0; i < kBins; ++i) bars[i][0] = (i + 0.5) / kBins;
  for (const Json& bin : reliability)
    bars[std::clamp(static_cast<int>(bin[0].get<double>() * kBins), 0, kBins - 1)][1] +=
        bin[2].get<double>();
  return bars;
}

/// The plotted rows' columns.
class Plotted {
 public:
  explicit Plotted(const Json& summary) : columns_(summary.value("plotted_rows", Json::object())) {}

  /// Of several values in a row, the first. Empty if there is no such column.
  std::vector<double> operator[](const std::string& name) const {
    return collect(columns_.value(name, columns_.value(name + "_0", Json::array())), as_number);
  }

  Points against(const std::string& y_name, const std::string& x_name) const {
    const std::vector<double> x = (*this)[x_name];
    const std::vector<double> y = (*this)[y_name];
    Points points;
    for (size_t i = 0; i < std::min(x.size(), y.size()); ++i) points.push_back({x[i], y[i]});
    return points;
  }

 private:
  Json columns_;
};

std::string information_figure(const Plotted& rows) {
  const Points points = rows.against("mutual_information", "entropy");
  if (std::ranges::none_of(points, [](const auto& point) { return point[1] > 0; })) return {};
  const std::vector<double> errors = rows["error"];
  const bool are_flags = !errors.empty() && std::ranges::none_of(errors, [](double x) {
    return x < 0 || (x > 0 && x < 1) || x > 1;
  });
  std::vector<Chart::Series> series{{"right", kScatter}};
  if (are_flags) series.push_back({"wrong", kScatter});
  for (size_t i = 0; i < points.size(); ++i)
    series[are_flags && errors[i] == 1 ? 1 : 0].points.push_back(points[i]);
  return html::figure({"Entropy (nats)", "Mutual information (nats)", series},
                      "<b>The two kinds of doubt.</b> High up, the samples disagree. Far right and "
                      "low, they agree that the row is ambiguous.");
}

std::string histogram_figure(const std::string& name, std::vector<double> values) {
  constexpr int kColumns = 24;
  std::erase_if(values, [](double x) { return !std::isfinite(x); });
  if (values.empty()) return {};
  const auto [low, high] = std::ranges::minmax(values);
  if (high == low) return {};
  Points bars(kColumns);
  for (int i = 0; i < kColumns; ++i) bars[i][0] = std::lerp(low, high, (i + 0.5) / kColumns);
  for (const double value : values)
    ++bars[std::min(static_cast<int>((value - low) / (high - low) * kColumns), kColumns - 1)][1];
  Chart chart{html::plain_title_of(name), "Share of rows", {{"", kBars, as_shares(bars)}}};
  chart.starts_at_zero = false;
  return html::figure(chart, "<b>How uncertain the rows are,</b> by the score that ranks them.");
}

std::string prediction_figure(const Plotted& rows, double level) {
  const Points ends = rows.against("upper", "lower");
  if (ends.empty()) return {};
  const std::string bars = fmt::format(
      "The bars are {:g}% intervals. Of several targets, this is the first.", 100 * level);
  Chart::Series series{"predicted", kScatter, rows.against("mean", "label"), ends};
  if (series.points.empty()) {
    const std::vector<double> means = rows["mean"];
    for (const double mean : means)
      series.points.push_back(
          {static_cast<double>(std::ranges::count_if(means, [&](double x) { return x < mean; })),
           mean});
    return html::figure({"Rows, by their prediction", "Predicted", {series}, {}, false, false},
                        "<b>The predictions.</b> " + bars);
  }
  const auto [low, high] = std::ranges::minmax(rows["label"]);
  return html::figure({"True",
                       "Predicted",
                       {{"exact", kGuide, {{low, low}, {high, high}}}, series},
                       {},
                       false,
                       false},
                      "<b>Predicted against true.</b> " + bars);
}

std::string error_figure(const Plotted& rows, const std::string& score, bool is_likelihood) {
  if (is_likelihood && !rows["label"].empty()) {
    return html::figure(
        {"Mean log-probability",
         "Quality",
         {{"", kScatter, rows.against("label", "mean")}},
         {},
         false,
         false},
        "<b>Quality against likelihood.</b> The likelier outputs should be the better ones.");
  }
  const bool has_deviation = !rows["deviation"].empty();
  Points points = rows.against("error", has_deviation ? "deviation" : score);
  std::erase_if(points, [](const auto& point) { return !std::isfinite(point[0] + point[1]); });
  if (std::ranges::none_of(points,
                           [](const auto& point) { return point[1] != 0 && point[1] != 1; }))
    return {};
  std::ranges::sort(points);
  std::vector<Chart::Series> series{
      {"rows", kScatter, points},
      {has_deviation ? "RMS of each fifth" : "mean of each fifth", kDots}};
  const double power = has_deviation ? 2 : 1;
  for (int fifth = 0; fifth < 5 && points.size() >= 20; ++fifth) {
    const Range some = Range{0, std::ssize(points)}.share(fifth, 5);
    std::array<double, 2> sums{};
    for (int64_t i = some.begin; i < some.end; ++i)
      sums = {sums[0] + points[i][0], sums[1] + std::pow(points[i][1], power)};
    const auto n = static_cast<double>(some.size());
    series[1].points.push_back({sums[0] / n, std::pow(sums[1] / n, 1 / power)});
  }
  if (series[1].points.empty()) series.pop_back();
  if (has_deviation)
    series.push_back({"calibrated",
                      kGuide,
                      {{points[0][0], points[0][0]}, {points.back()[0], points.back()[0]}}});
  return html::figure(
      {has_deviation ? "Predicted deviation" : html::plain_title_of(score),
       "Error",
       series,
       {},
       false,
       false},
      "<b>Error against uncertainty.</b> The less certain rows should have the larger errors.");
}

}  // namespace

std::string plot_curves(const Json& summary) {
  const Json curves = summary.value("curves", Json::object());
  const Json plain = summary.value("plain_curves", Json::object());
  std::string all;
  for (const auto& [name, rows] : curves.items()) {
    if (name == "entropy") {
      all += html::curve_figure(name, {{"right", kBars, as_shares(points_of(rows, 1))},
                                       {"wrong", kBars, as_shares(points_of(rows, 2))}});
      continue;
    }
    std::vector<Chart::Series> series{curve_of("sampled", name, curves, summary.at("rows"))};
    if (plain.contains(name))
      series.push_back(curve_of("plain pass", name, plain, summary["rows"]));
    all += html::curve_figure(name, series);
    if (name != "reliability") continue;
    series = {{"sampled", kBars, bin_counts(rows)}};
    if (plain.contains(name)) series.push_back({"plain pass", kBars, bin_counts(plain[name])});
    all += html::figure({"Confidence", "Predictions", series},
                        "<b>The counts of those bins.</b> A bin with few says little.");
  }
  return all;
}

std::string plot_rows(const Json& summary) {
  const Plotted rows(summary);
  const std::string score = summary.at("most_uncertain").at("by");
  const Json& settings = summary.at("settings");
  return prediction_figure(rows, settings.at("coverage")) +
         error_figure(rows, score, settings.at("task") == "likelihood") + information_figure(rows) +
         histogram_figure(score, rows[score]);
}

std::string plot_by_samples(const Json& summary) {
  std::string all;
  for (const std::string name : {"accuracy", "nll", "ece", "rmse", "pearson"}) {
    const Json::json_pointer place = Json::json_pointer("/by_samples/metrics") / name;
    if (!summary.contains(place)) continue;
    std::vector<Chart::Series> series{{"sampled", kDots, points_of(summary[place])}};
    const bool has_all_rows = summary["by_samples"].at("rows") == summary.at("rows");
    const double plain =
        as_number(summary.value(Json::json_pointer("/plain_metrics") / name, Json()));
    if (has_all_rows && !std::isnan(plain))
      series.push_back({"plain pass", kGuide, {{1, plain}, {series[0].points.back()[0], plain}}});
    all += html::figure(
        {"Samples", html::plain_title_of(name), series, {}, true, false},
        fmt::format("<b>{} against the number of samples,</b> on {} {} rows.", html::title_of(name),
                    has_all_rows ? "all" : "the first", html::cell(summary["by_samples"]["rows"])));
  }
  return all;
}

std::string confusion_table(const Json& summary) {
  if (!summary.contains("confusion")) return {};
  const Json names = summary.value("multi_label", false)
                         ? Json{"no", "yes"}
                         : summary.value("class_names", Json::array());
  const auto name_of = [&](size_t i) { return html::cell(i < names.size() ? names[i] : Json(i)); };
  std::string text = "<div class=scroll><table class=matrix><tr><th>";
  for (size_t i = 0; i < summary["confusion"].size(); ++i) text += "<th>" + name_of(i);
  for (size_t label = 0; const Json& line : summary["confusion"]) {
    const Shape counts = line;
    const auto total =
        static_cast<double>(std::max<int64_t>(std::reduce(counts.begin(), counts.end()), 1));
    text += "\n<tr><th>" + name_of(label);
    for (size_t i = 0; i < counts.size(); ++i) {
      text += fmt::format(R"(<td style="background:{}{:02x}">{})", kColours.at(i == label ? 0 : 1),
                          std::lround(130 * std::sqrt(static_cast<double>(counts[i]) / total)),
                          counts[i] == 0 ? "&middot;" : std::to_string(counts[i]));
    }
    ++label;
  }
  return text + "</table></div>\n";
}

}  // namespace dropcast
