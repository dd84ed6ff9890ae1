#include "results/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>

namespace dropcast {
namespace {

constexpr double kLeft = 62;
constexpr double kRight = Chart::kWidth - 16;
constexpr double kTop = 34;
constexpr double kBottom = Chart::kHeight - 48;

/// Runs from 0, or from 1 if it doubles, to a round number.
class Axis {
 public:
  Axis(double largest, double from, double to, bool doubles)
      : from_(from), to_(to), doubles_(doubles) {
    largest = std::isfinite(largest) && largest > 0 ? scaled(largest) : 1;
    const double power = std::pow(10, std::floor(std::log10(largest / 5)));
    for (const double factor : {10, 5, 2, 1}) {
      if (!doubles && largest <= 6 * factor * power) step_ = factor * power;
    }
    n_steps_ = std::max(1, static_cast<int>(std::ceil(largest / step_ - 1e-6)));
  }

  double place(double value) const {
    return from_ + (to_ - from_) * scaled(value) / (step_ * n_steps_);
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= n_steps_; ++i) values.push_back(doubles_ ? std::exp2(i) : i * step_);
    return values;
  }

 private:
  double scaled(double value) const { return doubles_ ? std::log2(value) : value; }

  double from_;
  double to_;
  bool doubles_;
  double step_ = 1;
  int n_steps_ = 1;
};

std::string text_at(double x, double y, std::string_view text, std::string_view attributes) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, attributes,
                     escape_markup(text));
}

std::string line(double x1, double y1, double x2, double y2, std::string_view attributes) {
  return fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" {}/>)", x1, y1, x2,
                     y2, attributes);
}

std::string marks(const Chart::Series& series, const Axis& x, const Axis& y,
                  std::string_view colour) {
  std::string svg;
  std::string path;
  for (const auto& [px, py] : series.points) {
    path += fmt::format("{:.1f},{:.1f} ", x.place(px), y.place(py));
    if (series.mark == Chart::Mark::kDots) {
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>)", x.place(px),
                         y.place(py), colour);
    } else if (series.mark == Chart::Mark::kBars) {
      const double width = 2 * (x.place(series.points[0][0]) - x.place(0)) - 1;
      svg += fmt::format(
          R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}" opacity="0.6"/>)",
          x.place(px) - width / 2, y.place(py), width, kBottom - y.place(py), colour);
    }
  }
  if (series.mark == Chart::Mark::kBars) return svg;
  const bool is_guide = series.mark == Chart::Mark::kGuide;
  return fmt::format(
      R"(<polyline points="{}" fill="none" stroke="{}" stroke-width="{}" stroke-dasharray="{}"/>{})",
      path, colour, is_guide ? 1.2 : 2, is_guide ? "5 4" : "none", svg);
}

}  // namespace

std::string escape_markup(std::string_view text) {
  std::string result(text);
  for (const auto& [sign, entity] :
       {std::pair{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}}) {
    boost::replace_all(result, sign, entity);
  }
  return result;
}

std::string Chart::svg(int left) const {
  std::array<double, 2> largest{};
  for (const Series& one : series) {
    for (const auto& point : one.points)
      largest = {std::max(largest[0], point[0]), std::max(largest[1], point[1])};
  }
  const Axis x(largest[0], kLeft, kRight, doubles_along_x);
  const Axis y(largest[1], kBottom, kTop, false);
  std::string body;
  for (const double tick : y.ticks()) {
    body += line(kLeft, y.place(tick), kRight, y.place(tick),
                 tick == 0 ? R"(stroke="#444")" : R"(stroke="#e4e4e4")");
    body +=
        text_at(kLeft - 7, y.place(tick) + 4, fmt::format("{:g}", tick), R"(text-anchor="end")");
  }
  for (const double tick : x.ticks()) {
    body += line(x.place(tick), kBottom, x.place(tick), kBottom + 4, R"(stroke="#444")");
    body +=
        text_at(x.place(tick), kBottom + 19, fmt::format("{:g}", tick), R"(text-anchor="middle")");
  }
  body +=
      text_at((kLeft + kRight) / 2, kHeight - 8, x_label, R"(text-anchor="middle" font-size="14")");
  body += text_at(-(kTop + kBottom) / 2, 15, y_label,
                  R"x(text-anchor="middle" font-size="14" transform="rotate(-90)")x");
  double legend_x = kLeft;
  size_t n_coloured = 0;
  for (const Series& one : series) {
    const char* colour =
        one.mark == Mark::kGuide ? "#888" : kColours.at(n_coloured++ % kColours.size());
    body += marks(one, x, y, colour);
    if (series.size() == 1) continue;
    body += line(legend_x, 14, legend_x + 16, 14,
                 fmt::format(R"(stroke="{}" stroke-width="3")", colour));
    body += text_at(legend_x + 21, 18, one.name, "");
    legend_x += 40 + 6.5 * static_cast<double>(one.name.size());
  }
  for (const Note& note : notes) {
    body += line(x.place(note.x), kTop, x.place(note.x), kBottom,
                 R"(stroke="#888" stroke-dasharray="2 3")");
    body += text_at(6 - kBottom, x.place(note.x) - 5, note.text,
                    R"x(font-size="11" transform="rotate(-90)")x");
  }
  return fmt::format(
      R"(<svg xmlns="http://www.w3.org/2000/svg" x="{3}" width="{0}" height="{1}" viewBox="0 0 {0} {1}" )"
      R"(role="img" aria-label="{4} against {5}" font-family="sans-serif" font-size="12.5" fill="#222">{2}</svg>)",
      kWidth, kHeight, body, left, escape_markup(y_label), escape_markup(x_label));
}

}  // namespace dropcast
