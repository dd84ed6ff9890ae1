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

bool is_number(std::string_view cell) { return any_number(cell).has_value(); }

/// The first records, as one separator cuts them.
struct Sample {
  Dialect dialect;
  std::vector<SampleLine> lines;
  std::string comment;  ///< The last one before them.

  CellViews typical() const { return dialect.split(lines[lines.size() / 2].text); }
};

Sample take_sample(const File& file, char separator) {
  Sample sample{{separator}, {}, {}};
  Records records(file, sample.dialect, {file.text_offset(), 1});
  while (sample.lines.size() < kSampleRecords && records.next()) {
    if (!sample.lines.empty() || !records.text().starts_with('#')) {
      sample.lines.push_back({std::string(records.text()), records.position()});
    } else {
      sample.comment = records.text().substr(1);
    }
  }
  if (sample.lines.empty()) refuse("{} has no rows", file.path().string());
  // Where rows start with a number, a line that starts as a comment does is no row.
  sample.dialect.has_comments = std::ranges::any_of(sample.lines, [&](const SampleLine& line) {
    return is_number(sample.dialect.split(line.text)[0]);
  });
  if (sample.dialect.has_comments)
    std::erase_if(sample.lines, [](const SampleLine& line) { return is_comment(line.text); });
  return sample;
}

/// Whether the separator cuts a number from most of the later lines. Names hold blanks too, so
/// between blanks the last cell must be a number or quoted.
bool cuts_numbers(const Sample& sample) {
  const auto later = std::span(sample.lines).subspan(sample.lines.size() / 2);
  const auto has_cells = [&](const SampleLine& line) {
    const CellViews cells = sample.dialect.split(line.text);
    return cells.size() > 1 && std::ranges::any_of(cells, is_number) &&
           (sample.dialect.separator != ' ' || Dialect{}.number(cells.back()) ||
            line.text.ends_with('"'));
  };
  return 2 * std::ranges::count_if(later, has_cells) >= std::ssize(later);
}

/// Whether one of the earlier lines has a word for each column.
bool has_names(const Sample& sample) {
  const size_t n_columns = sample.typical().size();
  return std::ranges::any_of(
      std::span(sample.lines).first(sample.lines.size() / 2), [&](const SampleLine& line) {
        const CellViews cells = sample.dialect.split(line.text);
        return cells.size() == n_columns && std::ranges::none_of(cells, is_number);
      });
}

/// The comma comes after the separators beside which it may be a decimal sign, and a blank after
/// all. One that cuts the header too goes before one that may be inside a cell.
Sample find_separator(const File& file) {
  std::vector<Sample> fitting;
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    if (Sample sample = take_sample(file, separator); cuts_numbers(sample))
      fitting.push_back(std::move(sample));
  }
  if (fitting.empty()) return take_sample(file, ',');
  const auto named = std::ranges::find_if(fitting, [&](const Sample& sample) {
    return sample.dialect.separator != ' ' && has_names(sample) &&
           sample.typical().size() >= fitting[0].typical().size();
  });
  const bool is_cut = fitting[0].dialect.split(fitting[0].lines[0].text).size() > 1;
  return named == fitting.end() || is_cut ? fitting[0] : *named;
}

/// Whether the commas lie inside the numbers of a single column, as in 1,5 or 250,000. Under a
/// single name they may as well follow R's row names, so there the decimal sign must be given.
bool is_one_column(const File& file, const Sample& sample, const std::string& decimal) {
  const auto is_one_number = [&](const SampleLine& line) {
    if (line.text.starts_with(',')) return false;
    if (decimal == "auto") return is_number(line.text);
    return Dialect{';', decimal == "comma", true}.number(line.text).has_value();
  };
  const auto has_comma = [](const SampleLine& line) {
    return line.text.find(',') != std::string::npos;
  };
  const auto first = std::ranges::find_if(sample.lines, is_one_number);
  const auto end = sample.lines.end();
  const auto first_cut = std::find_if(first, end, has_comma);
  if (first_cut == end || !std::all_of(first, end, is_one_number)) return false;
  if (first == sample.lines.begin()) return decimal == "comma";
  if (sample.dialect.split(std::prev(first)->text).size() > 1) return false;
  if (decimal != "auto") return true;
  refuse(
      "line {} of {} has {}, which could be one number or two cells. Name the decimal sign with "
      "--decimal point or --decimal comma",
      first_cut->position.line, file.path().string(), first_cut->text.substr(0, 40));
}

/// Whether the cell that the rows have beyond the header's is an empty one at their end, and not a
/// row name at their start, which R quotes.
bool ends_with_separator(const Dialect& dialect, std::span<const SampleLine> rows) {
  return std::ranges::all_of(rows, [&](const SampleLine& row) {
    return dialect.split(row.text).back().empty() && !row.text.starts_with('"');
  });
}

/// Reads on until a number shows the sign, as 0.5 or 12,25 does and 250,000 does not.
bool finds_decimal_comma(const File& file, const TableOutline& outline) {
  bool has_comma = false;
  std::string doubt;
  size_t n_read = 0;
  for (Records records(file, outline.dialect, outline.first_row); records.next();) {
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

bool is_words(const CellViews& cells) {
  return std::ranges::none_of(cells, is_number) && !std::ranges::all_of(cells, marks_missing);
}

/// Whether a line of units or remarks follows one that names every column but perhaps an index.
bool has_units(const Dialect& dialect, std::span<const SampleLine> lines, const CellViews& row) {
  if (lines.size() < 3 || std::ranges::none_of(row, is_number)) return false;
  const CellViews names = dialect.split(lines[0].text);
  const CellViews units = dialect.split(lines[1].text);
  if (names.size() != row.size() || units.size() != row.size() || !is_words(names) ||
      !is_words(units) || std::count(names.begin() + 1, names.end(), std::string_view()) > 0 ||
      is_words(dialect.split(lines[2].text)))
    return false;
  // In a single column, any other word is a bad cell.
  return row.size() > 1 || units[0].starts_with('(') || units[0].starts_with('[');
}

/// A title is text that fills fewer columns than a header would, or that stands above a header.
bool is_title(const Dialect& dialect, std::span<const SampleLine> lines, const CellViews& row) {
  const std::string& line = lines[0].text;
  const CellViews cells = dialect.split(line);
  if (!is_words(cells.size() == row.size() ? cells : CellViews{cells[0]}) ||
      has_units(dialect, lines, row))
    return false;
  // In a single column, a word under the header is a bad cell, unless the first line is a phrase.
  if (row.size() == 1 && line.find(' ') == std::string_view::npos) return false;
  const size_t n_filled = cells.size() - std::ranges::count(cells, std::string_view());
  return n_filled + 1 < row.size() || cells.size() > row.size() ||
         (is_words(dialect.split(lines[1].text)) && std::ranges::any_of(row, is_number));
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
  Sample found = find_separator(file);
  if (is_one_column(file, found, settings.decimal)) found = take_sample(file, ';');
  const auto& [dialect, sample, comment] = found;
  TableOutline outline{dialect, {}, {}, false, {}};
  const CellViews typical = found.typical();
  size_t first = 0;
  while (first + 1 < sample.size() && is_title(dialect, std::span(sample).subspan(first), typical))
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
  size_t n_header_lines = has_header ? 1 : 0;
  if (has_header && has_units(dialect, std::span(sample).subspan(first), typical)) {
    outline.second_names = collect(dialect.split(sample[first + 1].text), cell_text);
    n_header_lines = 2;
  }
  outline.first_row = sample[first + n_header_lines].position;
  const CellViews names = has_header ? top : dialect.split(comment);
  if (has_header || (!comment.empty() && names.size() == typical.size())) {
    outline.names = collect(names, cell_text);
  } else {
    for (size_t i = 0; i < typical.size(); ++i) outline.names.push_back(std::to_string(i));
  }
  if (outline.names.size() < typical.size()) {
    const bool is_last = ends_with_separator(dialect, std::span(sample).subspan(first + 1));
    outline.names.emplace(is_last ? outline.names.end() : outline.names.begin());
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
