#include "data/table_outline.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <cmath>
#include <set>
#include <span>

#include "support/errors.h"
#include "support/tensors.h"

namespace dropcast {
namespace {

constexpr size_t kSampleRecords = 64;

struct SampleLine {
  std::string text;
  TextPosition position;
};

/// The cell's value with either decimal sign, for finding the layout before that sign is known.
std::optional<double> any_number(std::string_view cell) {
  const std::optional<double> number = Dialect{',', false, true}.number(cell);
  return number ? number : Dialect{',', true, true}.number(cell);
}

bool is_number(std::string_view cell) { return any_number(cell).has_value(); }

/// The first separator that most of the sample's later half has. The comma comes after those beside
/// which it may be a decimal sign, and a blank after all, since names hold blanks.
char find_separator(const std::vector<SampleLine>& sample) {
  const auto later = sample.begin() + std::ssize(sample) / 2;
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    const auto has_cells = [&](const SampleLine& line) {
      const CellViews cells = Dialect{separator}.split(line.text);
      return cells.size() > 1 && (separator != ' ' || Dialect{}.number(cells.back())) &&
             std::ranges::any_of(cells, is_number);
    };
    if (2 * std::count_if(later, sample.end(), has_cells) >= sample.end() - later) return separator;
  }
  return ',';
}

/// Reads on until a number shows the sign, as 0.5 or 12,25 does and 250,000 does not.
bool finds_decimal_comma(const File& file, const TableOutline& outline) {
  bool has_comma = false;
  std::string doubt;
  size_t n_read = 0;
  for (Records records(file, outline.first_row); records.next();) {
    if (++n_read > kSampleRecords && has_comma) break;
    if (records.text().find_first_of(".,") == std::string_view::npos) continue;
    for (const std::string_view cell : outline.dialect.split(records.text())) {
      const size_t place = cell.find_first_of(".,");
      if (place == std::string_view::npos) continue;
      const bool is_comma = cell[place] == ',';
      if (!Dialect{',', is_comma}.number(cell)) continue;
      if (!is_grouped(cell, cell[place])) {
        if (!is_comma) return false;
        has_comma = true;
      } else if (doubt.empty()) {
        doubt = fmt::format("line {} of {} has {}", records.position().line, file.path().string(),
                            cell);
      }
    }
  }
  if (has_comma || doubt.empty()) return has_comma;
  refuse(
      "{}, and no number shows whether that sign marks decimals or thousands. Name the decimal "
      "sign with --decimal point or --decimal comma",
      doubt);
}

bool marks_missing(std::string_view cell) {
  const std::string word = boost::to_lower_copy(std::string(cell));
  return word.empty() || word == "na" || word == "nan" || word == "n/a" || word == "null" ||
         word == "inf" || word == "-inf" || word == "?";
}

/// A title is text that fills fewer columns than a header would, or that stands above a header.
bool is_title(const Dialect& dialect, std::string_view line, std::string_view next,
              const CellViews& row) {
  const auto is_words = [&](const CellViews& cells) {
    return std::ranges::none_of(cells, is_number) && !std::ranges::all_of(cells, marks_missing);
  };
  const CellViews cells = dialect.split(line);
  if (!is_words(cells.size() == row.size() ? cells : CellViews{cells[0]})) return false;
  // In a single column, a word under the header is a bad cell, unless the first line is a phrase.
  if (row.size() == 1 && line.find(' ') == std::string_view::npos) return false;
  const size_t n_filled = cells.size() - std::ranges::count(cells, std::string_view());
  return n_filled + 1 < row.size() || cells.size() > row.size() ||
         (is_words(dialect.split(next)) && std::ranges::any_of(row, is_number));
}

/// Whether a first line of numbers stands apart from the others, as years or wavelengths would:
/// distinct whole numbers over lines that all have fractions, or a rising series far from the
/// columns.
bool stands_apart(const Dialect& dialect, std::span<const SampleLine> lines) {
  const auto rows = collect(lines, [&](const SampleLine& line) {
    return collect(dialect.split(line.text),
                   [](auto cell) { return any_number(cell).value_or(NAN); });
  });
  const std::vector<double>& top = rows[0];
  const auto rest = std::span(rows).subspan(1);
  const auto has_fraction = [](const std::vector<double>& row) {
    return std::ranges::any_of(row, [](double value) { return value > std::floor(value); });
  };
  if (rest.size() < 3 || std::ranges::any_of(top, [](double value) { return std::isnan(value); }) ||
      std::ranges::any_of(rest, [&](const auto& row) { return row.size() != top.size(); }) ||
      std::set(top.begin(), top.end()).size() < top.size())
    return false;
  if (!has_fraction(top) && std::ranges::all_of(rest, has_fraction)) return true;
  for (size_t i = 0; i < top.size(); ++i) {
    const auto [least, most] =
        std::ranges::minmax(collect(rest, [i](const auto& row) { return row[i]; }));
    if (top[i] >= 2 * least - most && top[i] <= 2 * most - least) return false;
  }
  return top.size() > 2 && std::ranges::is_sorted(top);
}

/// Whether the first of the lines names the columns of the rows after it. Refuses one that may be
/// either.
bool is_header(const File& file, const Dialect& dialect, std::span<const SampleLine> lines,
               const CellViews& row, bool has_fractions) {
  const SampleLine& line = lines[0];
  const CellViews cells = dialect.split(line.text);
  if (cells.size() + 1 == row.size()) return true;
  // A table of words alone, such as class names, is taken to have one.
  if (std::ranges::none_of(row, is_number)) return true;
  std::optional<size_t> word;
  int64_t n_numbers = 0;
  bool counts_up = true;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (is_number(cells[i])) {
      counts_up &= cells[i] == std::to_string(n_numbers++);
    } else if (!marks_missing(cells[i]) && is_number(row[i])) {
      word = word.value_or(i);
    }
  }
  // pandas calls unnamed columns 0, 1, 2.
  if (counts_up &&
      (word || (n_numbers > 0 && cells[0].empty()) || (n_numbers > 1 && has_fractions)))
    return true;
  const bool has_flags_only =
      std::ranges::all_of(row, [](auto cell) { return cell == "0" || cell == "1"; });
  if (word || (counts_up && n_numbers > (has_flags_only ? 2 : 1)) || stands_apart(dialect, lines)) {
    refuse(
        "line {}, column {} of {} is {:?}: the line could be a header or a row. Say which with "
        "--header yes or --header no",
        line.position.line, word.value_or(0) + 1, file.path().string(),
        cells[word.value_or(0)].substr(0, 40));
  }
  return false;
}

}  // namespace

TableOutline read_table_outline(const File& file, const ReadSettings& settings) {
  const std::string& header = settings.header;
  std::vector<SampleLine> sample;
  std::string comment;
  Records records(file, {file.text_offset(), 1});
  while (sample.size() < kSampleRecords && records.next()) {
    if (!sample.empty() || !records.text().starts_with('#')) {
      sample.push_back({std::string(records.text()), records.position()});
    } else {
      comment = records.text().substr(1);
    }
  }
  if (sample.empty()) refuse("{} has no rows", file.path().string());
  TableOutline outline{{find_separator(sample)}, {}, false, {}};
  const Dialect& dialect = outline.dialect;
  const CellViews typical = dialect.split(sample[sample.size() / 2].text);
  size_t first = 0;
  while (first + 1 < sample.size() &&
         is_title(dialect, sample[first].text, sample[first + 1].text, typical))
    ++first;
  const bool has_fractions = std::ranges::any_of(
      typical, [](auto cell) { return cell.find_first_of(".,") != std::string_view::npos; });
  const CellViews top = dialect.split(sample[first].text);
  const bool fits =
      top.size() == typical.size() || (top.size() + 1 == typical.size() && !is_number(top[0]));
  const bool has_header =
      fits && (header == "auto" ? is_header(file, dialect, std::span(sample).subspan(first),
                                            typical, has_fractions)
                                : header == "yes");
  if (has_header && first + 1 == sample.size()) refuse("{} has no rows", file.path().string());
  outline.first_row = sample[first + (has_header ? 1 : 0)].position;
  const CellViews names = has_header ? top : dialect.split(comment);
  if (has_header && names.size() < typical.size()) outline.names.emplace_back();
  for (size_t i = 0; outline.names.size() < typical.size(); ++i) {
    const bool is_named = has_header || (!comment.empty() && names.size() == typical.size());
    outline.names.push_back(is_named ? cell_text(names[i]) : std::to_string(i));
  }
  outline.has_index =
      typical.size() > 1 && (outline.names[0].empty() || outline.names[0] == "Unnamed: 0");
  outline.dialect.has_thousands = settings.decimal != "auto";
  outline.dialect.has_decimal_comma =
      settings.decimal == "auto" ? dialect.separator != ',' && finds_decimal_comma(file, outline)
                                 : settings.decimal == "comma";
  return outline;
}

}  // namespace dropcast
