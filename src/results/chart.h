#pragma once

#include <array>
#include <string>
#include <vector>

namespace dropcast {

/// Text as it must be written inside HTML or SVG to stay text.
std::string escape_markup(std::string_view text);

/// A plot as a self-contained SVG element.
struct Chart {
  enum class Mark : uint8_t { kLine, kDots, kBars, kGuide, kScatter };
  struct Series {
    std::string name;
    Mark mark = Mark::kLine;
    std::vector<std::array<double, 2>> points;
    /// Empty, or each point's interval. A line has them as a band.
    std::vector<std::array<double, 2>> bounds;
  };
  /// A labelled vertical line.
  struct Note {
    double x = 0;
    std::string text;
  };

  std::string x_label;
  std::string y_label;
  std::vector<Series> series;
  std::vector<Note> notes;
  bool doubles_along_x = false;  ///< The x axis is logarithmic, with ticks at powers of two.
  bool starts_at_zero = true;

  static constexpr int kWidth = 440;
  static constexpr int kHeight = 320;
  /// `left` places it inside another SVG element.
  std::string svg(int left = 0) const;
};

/// Okabe and Ito's colours, which stay apart under colour blindness.
constexpr std::array kColours = {"#0072b2", "#d55e00", "#009e73", "#e69f00", "#cc79a7", "#56b4e9"};

}  // namespace dropcast
