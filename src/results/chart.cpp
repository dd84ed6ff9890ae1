#include "results/chart.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <cmath>
#include <functional>

namespace dropcast {
namespace {

constexpr double kLeft = 72;
constexpr double kRight = Chart::kWidth - 16;
constexpr double kTop = 34;
constexpr double kBottom = Chart::kHeight - 48;

/// Runs from one round number to another, or from 1 if it doubles.
class Axis {
 public:
  Axis(std::array<double, 2> ends, double from, double to, bool doubles)
      : from_(from), to_(to), doubles_(doubles) {
    auto [low, high] = doubles ? std::array{0.0, std::log2(std::max(ends[1], 2.0))} : ends;
    if (!(low <= high)) low = high = 0;
    if (high - low <= 1e-9 * std::abs(high)) high = low + (low == 0 ? 1 : std::abs(low) / 100);
    const double power = std::pow(10, std::floor(std::log10((high - low) / 5)));
    for (const double factor : {10, 5, 2, 1}) {
      if (!doubles && high - low <= 6 * factor * power) step_ = factor * power;
    }
    if (doubles) step_ = std::ceil(high / 8);
    first_ = std::floor(low / step_ + 1e-6);
    n_steps_ = std::max(1, static_cast<int>(std::ceil(high / step_ - first_ - 1e-6)));
  }

  double place(double value) const {
    return from_ +
           (to_ - from_) * ((doubles_ ? std::log2(value) : value) / step_ - first_) / n_steps_;
  }

  std::vector<double> ticks() const {
    std::vector<double> values;
    for (int i = 0; i <= n_steps_; ++i)
      values.push_back(doubles_ ? std::exp2(i * step_) : (first_ + i) * step_);
    return values;
  }

 private:
  double from_;
  double to_;
  bool doubles_;
  double step_ = 1;
  double first_ = 0;  ///< In steps.
  int n_steps_ = 1;
};

/// Bars stand side by side.
double half_bar(const Chart::Series& series) {
  return series.points.size() < 2 ? 0.01 : (series.points[1][0] - series.points[0][0]) / 2;
}

/// The least and the largest of the series' x, and of their y.
std::array<std::array<double, 2>, 2> extent_of(const Chart& chart) {
  const double start = chart.starts_at_zero ? 0 : INFINITY;
  std::array<std::array<double, 2>, 2> ends{{{start, -start}, {start, -start}}};
  const auto include = [&](int axis, double value) {
    if (std::isfinite(value))
      ends.at(axis) = {std::min(ends.at(axis)[0], value), std::max(ends.at(axis)[1], value)};
  };
  for (const Chart::Series& series : chart.series) {
    for (const auto& [x, y] : series.points) {
      include(0, series.mark == Chart::Mark::kBars ? x + half_bar(series) : x);
      include(0, series.mark == Chart::Mark::kBars ? x - half_bar(series) * 0.999 : x);
      include(1, y);
    }
    // A band that rests on a few rows would flatten its curve.
    if (series.mark == Chart::Mark::kLine) continue;
    for (const auto& bounds : series.bounds)
      std::ranges::for_each(bounds, std::bind_front(include, 1));
  }
  return ends;
}

std::string text_at(double x, double y, std::string_view text, std::string_view attributes) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" {}>{}</text>)", x, y, attributes,
                     escape_markup(text));
}

std::string line(double x1, double y1, double x2, double y2, std::string_view attributes) {
  return fmt::format(R"(<line x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}" {}/>)", x1, y1, x2,
                     y2, attributes);
}

std::string intervals(const Chart::Series& series, const Axis& x, const Axis& y,
                      std::string_view colour) {
  std::string bars;
  std::array<std::string, 2> edges;
  for (size_t i = 0; i < series.bounds.size(); ++i) {
    const double place = x.place(series.points[i][0]);
    const double low = std::min(y.place(series.bounds[i][0]), kBottom);
    const double high = std::max(y.place(series.bounds[i][1]), kTop);
    bars += line(place, low, place, high, fmt::format(R"(stroke="{}" opacity="0.3")", colour));
    edges[0] += fmt::format("{:.1f},{:.1f} ", place, low);
    edges[1].insert(0, fmt::format("{:.1f},{:.1f} ", place, high));
  }
  if (series.mark != Chart::Mark::kLine || bars.empty()) return bars;
  return fmt::format(R"(<polygon points="{}{}" fill="{}" opacity="0.15"/>)", edges[0], edges[1],
                     colour);
}

std::string marks(const Chart::Series& series, const Axis& x, const Axis& y,
                  std::string_view colour) {
  std::string svg = intervals(series, x, y, colour);
  std::string path;
  for (const auto& [px, py] : series.points) {
    if (!std::isfinite(px + py)) continue;
    path += fmt::format("{:.1f},{:.1f} ", x.place(px), y.place(py));
    if (series.mark == Chart::Mark::kDots) {
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="3.5" fill="{}"/>)", x.place(px),
                         y.place(py), colour);
    } else if (series.mark == Chart::Mark::kScatter) {
      svg += fmt::format(R"(<circle cx="{:.1f}" cy="{:.1f}" r="2.3" fill="{}" opacity="0.6"/>)",
                         x.place(px), y.place(py), colour);
    } else if (series.mark == Chart::Mark::kBars) {
      const double width = 2 * (x.place(px + half_bar(series)) - x.place(px)) - 1;
      svg += fmt::format(
          R"(<rect x="{:.1f}" y="{:.1f}" width="{:.1f}" height="{:.1f}" fill="{}" opacity="0.6"/>)",
          x.place(px) - width / 2, y.place(py), width, kBottom - y.place(py), colour);
    }
  }
  if (series.mark == Chart::Mark::kBars || series.mark == Chart::Mark::kScatter) return svg;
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
  const auto ends = extent_of(*this);
  const Axis x(ends[0], kLeft, kRight, doubles_along_x);
  const Axis y(ends[1], kBottom, kTop, false);
  std::string body;
  for (const double tick : y.ticks()) {
    body += line(kLeft, y.place(tick), kRight, y.place(tick),
                 tick == y.ticks()[0] ? R"(stroke="#444")" : R"(stroke="#e4e4e4")");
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
  const size_t grid_end = body.size();
  for (const Series& one : series) {
    const char* colour =
        one.mark == Mark::kGuide ? "#888" : kColours.at(n_coloured++ % kColours.size());
    // Of curves that coincide, the first stays in sight.
    body.insert(
        series[0].mark == Mark::kScatter || one.mark == Mark::kScatter ? body.size() : grid_end,
        marks(one, x, y, colour));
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
