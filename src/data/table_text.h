#pragma once

// The text of a CSV, TSV or `numpy.savetxt` table: its records, their cells, and its dialect.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "support/file.h"

namespace dropcast {

using CellViews = std::vector<std::string_view>;

/// Where a record starts. Lines count from 1.
struct TextPosition {
  int64_t offset = 0;
  int64_t line = 1;
};

struct Dialect {
  char separator = ',';  ///< A space stands for any run of blanks.
  bool has_decimal_comma = false;
  /// The sign that is not the decimal one may stand between thousands.
  bool has_thousands = false;
  bool has_comments = false;  ///< As `numpy.savetxt` writes them: "#", alone or before a blank.

  /// The cells, without the blanks and quotes around them.
  CellViews split(std::string_view record) const;
  /// The quick way through a record of plain numbers: reads the cells that are `wanted` into
  /// `values`, by column. False if anything is unusual, and `split` must say what.
  bool read_plain(std::string_view record, const std::vector<char>& wanted, double* values) const;
  /// None unless the cell is one finite number, True or False.
  std::optional<double> number(std::string_view cell) const;
};

/// Reads records in order, passing over blank ones and comments. A quoted cell may span lines.
class Records {
 public:
  Records(const File& file, const Dialect& dialect, TextPosition start)
      : file_(file), dialect_(dialect), next_(start), buffer_offset_(start.offset) {}

  /// False at the end of the file.
  bool next();
  /// Valid until the next call.
  std::string_view text() const { return text_; }
  TextPosition position() const { return position_; }

 private:
  bool read_record();

  const File& file_;
  Dialect dialect_;
  TextPosition position_;
  TextPosition next_;
  int64_t buffer_offset_;
  std::string buffer_;
  std::string_view text_;
};

/// A cell's text with its doubled quotes undone.
std::string cell_text(std::string_view cell);

bool is_comment(std::string_view record);

/// The cell's value with either decimal sign, for when that sign is not known.
std::optional<double> any_number(std::string_view cell);

/// Whether the text is a whole number with `sign` between its thousands, as "250,000" is.
bool is_grouped(std::string_view text, char sign);

}  // namespace dropcast
