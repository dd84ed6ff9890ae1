#include "results/compare.h"

#include "results/comparison.h"
#include "results/folder.h"
#include "results/html.h"
#include "support/csv.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Plain text, with the heads first.
using Lines = std::vector<std::vector<std::string>>;

/// With the decimals that show two digits of `error`, or without one, four of its own.
std::string rounded(double value, double error) {
  if (std::isnan(value)) return "-";
  if (!(error > 0)) return fmt::format("{:#.4g}", value);
  return fmt::format("{:.{}f}", value,
                     std::clamp(1 - static_cast<int>(std::floor(std::log10(error))), 0, 8));
}

Lines method_lines(const Comparison& comparison) {
  Lines lines{{"Method", "Runs"}};
  for (const std::string& metric : comparison.metrics)
    lines[0].push_back(html::plain_title_of(metric));
  for (const Method& method : comparison.methods) {
    lines.push_back({method.name, std::to_string(method.runs.size())});
    for (const std::string& metric : comparison.metrics) {
      const auto [mean, error] = Comparison::average(method, metric);
      lines.back().push_back(rounded(mean, error) +
                             (std::isnan(error) ? "" : " \u00b1 " + rounded(error, error)));
    }
  }
  return lines;
}

Lines difference_lines(const Comparison& comparison) {
  Lines lines{{"Method", "Less", "Metric", "Difference", "95% interval", "Over"}};
  for (const auto& [method, other, metric, value, reach, over] : comparison.differences) {
    lines.push_back({method, other, html::plain_title_of(metric), rounded(value, reach),
                     std::isnan(reach)
                         ? "-"
                         : rounded(value - reach, reach) + " to " + rounded(value + reach, reach),
                     over});
  }
  return lines;
}

std::string as_text(const Lines& lines) {
  std::vector<size_t> widths(lines[0].size());
  for (const auto& line : lines) {
    for (size_t i = 0; i < line.size(); ++i) widths[i] = std::max(widths[i], line[i].size());
  }
  std::string text;
  for (const auto& line : lines) {
    text += fmt::format("{:<{}}", line[0], widths[0]);
    for (size_t i = 1; i < line.size(); ++i) text += fmt::format("  {:>{}}", line[i], widths[i]);
    text += '\n';
  }
  return text;
}

// In braces, a cell can't be taken for an argument of the line break before it.
std::string latex_text(const std::string& text) {
  static const std::map<char, std::string> commands = {{'\\', "\\textbackslash{}"},
                                                       {'^', "\\textasciicircum{}"},
                                                       {'~', "\\textasciitilde{}"},
                                                       {'<', "\\textless{}"},
                                                       {'>', "\\textgreater{}"},
                                                       {'|', "\\textbar{}"},
                                                       {'\n', " "},
                                                       {'\r', " "}};
  std::string escaped;
  for (const char letter : text) {
    if (std::string_view("{}$&#%_").find(letter) != std::string_view::npos) escaped += '\\';
    escaped += commands.contains(letter) ? commands.at(letter) : std::string(1, letter);
  }
  boost::replace_all(escaped, "\u00b1", "$\\pm$");
  return text.starts_with('[') || text.starts_with('*') ? "{" + escaped + "}" : escaped;
}

std::string as_latex(const Lines& lines) {
  std::string text =
      fmt::format("\\begin{{tabular}}{{l{}}}\n\\hline\n", std::string(lines[0].size() - 1, 'r'));
  for (const auto& line : lines)
    text += fmt::format("{} \\\\\n{}", fmt::join(collect(line, latex_text), " & "),
                        &line == lines.data() ? "\\hline\n" : "");
  return text + "\\hline\n\\end{tabular}\n";
}

std::string as_html(const Lines& lines) {
  Lines escaped = collect(lines, [](const auto& line) { return collect(line, escape_markup); });
  return html::table(escaped[0], {escaped.begin() + 1, escaped.end()});
}

std::string csv_number(double value) { return std::isnan(value) ? "" : fmt::to_string(value); }

std::string methods_csv(const Comparison& comparison) {
  std::string text = "method,runs";
  for (const std::string& metric : comparison.metrics)
    text += "," + csv_text(metric) + "," + csv_text(metric + "_standard_error");
  for (const Method& method : comparison.methods) {
    text += fmt::format("\n{},{}", csv_text(method.name), method.runs.size());
    for (const std::string& metric : comparison.metrics) {
      const auto [mean, error] = Comparison::average(method, metric);
      text += fmt::format(",{},{}", csv_number(mean), csv_number(error));
    }
  }
  return text + "\n";
}

std::string differences_csv(const Comparison& comparison) {
  std::string text = "method,less,metric,difference,lower,upper,over\n";
  for (const auto& [method, other, metric, value, reach, over] : comparison.differences) {
    text +=
        fmt::format("{},{},{},{},{},{},{}\n", csv_text(method), csv_text(other), csv_text(metric),
                    value, csv_number(value - reach), csv_number(value + reach), over);
  }
  return text;
}

std::string comparison_page(const Comparison& comparison) {
  std::string figures;
  for (const std::string name :
       {"reliability", "interval_coverage", "risk_coverage", "f1_coverage"}) {
    const auto series = collect(comparison.methods, [&](const Method& method) {
      return Chart::Series{method.name, Chart::Mark::kLine, Comparison::curve(method, name)};
    });
    if (std::ranges::any_of(series, [](const auto& line) { return !line.points.empty(); }))
      figures += html::curve_figure(name, series);
  }
  std::string page =
      html::page_start("Comparison") +
      html::section("Metrics", "The mean over each method's runs, with its standard error.",
                    as_html(method_lines(comparison)));
  if (!figures.empty())
    page += html::section("Calibration and risk", "Each method's runs are pooled.",
                          html::figures(figures));
  if (!comparison.differences.empty())
    page += html::section("Paired differences", "Where two methods ran on the same rows.",
                          as_html(difference_lines(comparison)));
  return page + "</html>\n";
}

}  // namespace

std::string compare_methods(const std::vector<std::string>& operands,
                            const std::filesystem::path& out, bool overwrite) {
  try {
    const Comparison comparison(operands);
    const std::string names = write_outputs(out, overwrite,
                                            {{"compare.csv", methods_csv(comparison)},
                                             {"differences.csv", differences_csv(comparison)},
                                             {"compare.tex", as_latex(method_lines(comparison))},
                                             {"compare.html", comparison_page(comparison)}});
    std::string text = as_text(method_lines(comparison)) + "\n";
    if (!comparison.differences.empty()) {
      text += as_text(difference_lines(comparison)) + "\n";
    } else if (comparison.methods.size() > 1) {
      text += "No two methods ran on the same input and labels, so none are paired.\n";
    }
    return text + "Wrote " + names + "\n";
  } catch (const Json::exception& error) {
    refuse("a summary.json is damaged: {}", error.what());
  }
}

}  // namespace dropcast
