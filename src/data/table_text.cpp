#include "data/table_text.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <cmath>

#include "support/errors.h"

namespace dropcast {
namespace {

constexpr int64_t kMostRecordBytes = 1 << 28;
constexpr size_t kSampleRecords = 64;

using CellViews = std::vector<std::string_view>;

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

/// The end of the quoted cell that opens at `begin`, past its closing quote. The text's size + 1 if
/// it does not close.
size_t skip_quoted(std::string_view text, size_t begin) {
  for (size_t quote = text.find('"', begin + 1); quote != std::string_view::npos;
       quote = text.find('"', quote + 2)) {
    if (quote + 1 == text.size() || text[quote + 1] != '"') return quote + 1;
  }
  return text.size() + 1;
}

/// Where the first record of `text` ends, or its size or more if it does not.
size_t find_record_end(std::string_view text) {
  for (size_t from = 0; from < text.size();) {
    std::string_view line = text.substr(0, text.find('\n', from));
    line = line.substr(0, line.find('\r', from));
    const size_t quote = line.find('"', from);
    if (quote == std::string_view::npos) return line.size();
    // A quote inside a cell, as in 5", opens nothing.
    const bool opens =
        quote == 0 || std::string_view(",;\t ").find(text[quote - 1]) != std::string_view::npos;
    from = opens ? skip_quoted(text, quote) : quote + 1;
  }
  return text.size();
}

struct SampleLine {
  std::string text;
  TextPosition position;
};

/// The first separator that most of the sample's later half has. The comma comes after those beside
/// which it may be a decimal sign, and a blank after all, since names hold blanks.
Dialect find_dialect(const std::vector<SampleLine>& sample) {
  const auto share = [&](const auto& test) {
    const auto later = sample.begin() + std::ssize(sample) / 2;
    return static_cast<double>(std::count_if(later, sample.end(), test)) /
           static_cast<double>(sample.end() - later);
  };
  for (const char separator : {'\t', ';', ',', '|', ' '}) {
    const Dialect dialect{separator};
    const auto has_cells = [&](const SampleLine& line) {
      const CellViews cells = dialect.split(line.text);
      return cells.size() > 1 && (separator != ' ' || dialect.number(cells.back())) &&
             std::ranges::any_of(cells, [&](auto cell) {
               return Dialect{separator, separator != ','}.number(cell) || dialect.number(cell);
             });
    };
    if (share(has_cells) < 0.5) continue;
    // Beside decimal points, a comma would separate thousands.
    const auto has_point = [&](const SampleLine& line) {
      return std::ranges::any_of(dialect.split(line.text), [&](auto cell) {
        return cell.find('.') != std::string_view::npos && dialect.number(cell);
      });
    };
    return {separator, separator != ',' && share(has_point) == 0};
  }
  return {};
}

bool marks_missing(std::string_view cell) {
  const std::string word = boost::to_lower_copy(std::string(cell));
  return word.empty() || word == "na" || word == "nan" || word == "n/a" || word == "null" ||
         word == "inf" || word == "-inf" || word == "?";
}

/// A title is text that fills fewer columns than a header would, or that stands above a header.
bool is_title(const Dialect& dialect, std::string_view line, std::string_view next,
              const CellViews& row) {
  const auto is_number = [&](std::string_view cell) { return dialect.number(cell).has_value(); };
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

/// Whether the line names the columns of the rows after it. Refuses one that may be either.
bool is_header(const File& file, const Dialect& dialect, const SampleLine& line,
               const CellViews& row, bool has_fractions) {
  const CellViews cells = dialect.split(line.text);
  if (cells.size() + 1 == row.size()) return true;
  // A table of words alone, such as class names, is taken to have one.
  if (std::ranges::none_of(row, [&](auto cell) { return dialect.number(cell).has_value(); }))
    return true;
  std::optional<size_t> word;
  int64_t n_numbers = 0;
  bool counts_up = true;
  for (size_t i = 0; i < cells.size(); ++i) {
    if (dialect.number(cells[i])) {
      counts_up &= cells[i] == std::to_string(n_numbers++);
    } else if (!marks_missing(cells[i]) && dialect.number(row[i])) {
      word = word.value_or(i);
    }
  }
  // pandas calls unnamed columns 0, 1, 2.
  if (counts_up &&
      (word || (n_numbers > 0 && cells[0].empty()) || (n_numbers > 1 && has_fractions)))
    return true;
  if (word || (counts_up && n_numbers > 2)) {
    refuse(
        "line {}, column {} of {} is {:?}: the line could be a header or a row. Say which with "
        "--header yes or --header no",
        line.position.line, word.value_or(0) + 1, file.path().string(),
        cells[word.value_or(0)].substr(0, 40));
  }
  return false;
}

}  // namespace

bool Records::read_record() {
  for (int64_t n_wanted = 1 << 16;; n_wanted *= 4) {
    const std::string_view rest = std::string_view(buffer_).substr(next_.offset - buffer_offset_);
    const size_t end = find_record_end(rest);
    if (end + 1 < rest.size() || next_.offset + std::ssize(rest) >= file_.size()) {
      position_ = next_;
      text_ = rest.substr(0, end);
      next_.offset += static_cast<int64_t>(
          std::min(rest.size(), end + (rest.substr(end).starts_with("\r\n") ? 2 : 1)));
      next_.line +=
          1 + (text_.find('\n') == std::string_view::npos ? 0 : std::ranges::count(text_, '\n'));
      return !rest.empty();
    }
    if (std::ssize(rest) > kMostRecordBytes)
      refuse("line {} of {} is longer than 256 MB", next_.line, file_.path().string());
    buffer_ = file_.text_at(next_.offset, std::max(n_wanted, 4 * std::ssize(rest)));
    buffer_offset_ = next_.offset;
  }
}

bool Records::next() {
  while (read_record()) {
    if (text_.find_first_not_of(" \t,;") != std::string_view::npos) return true;
  }
  return false;
}

CellViews Dialect::split(std::string_view record) const {
  CellViews cells;
  cells.reserve(64);
  if (separator == ' ') record = trimmed(record);
  for (size_t begin = 0; begin <= record.size();) {
    while (begin < record.size() && record[begin] == ' ') ++begin;
    const bool is_quoted = begin < record.size() && record[begin] == '"';
    size_t end = is_quoted ? std::min(skip_quoted(record, begin), record.size()) : begin;
    while (end < record.size() && record[end] != separator) ++end;
    std::string_view cell = trimmed(record.substr(begin, end - begin));
    if (is_quoted && cell.size() > 1 && cell.back() == '"')
      cell = trimmed(cell.substr(1, cell.size() - 2));
    cells.push_back(cell);
    begin = end + 1;
  }
  return cells;
}

bool Dialect::read_plain(std::string_view record, const std::vector<char>& wanted,
                         double* values) const {
  const char* next = record.data();
  const char* end = next + record.size();
  for (size_t column = 0; column < wanted.size(); ++column) {
    if (column > 0) {
      if (next == end || *next != separator) return false;
      ++next;
    }
    if (wanted[column] == 0) {
      if (next == end || *next == '"' || *next == ' ') return false;
      next = std::find(next, end, separator);
      continue;
    }
    const auto [stop, error] = std::from_chars(next, end, values[column]);
    if (error != std::errc() || !std::isfinite(values[column])) return false;
    next = stop;
  }
  return next == end;
}

std::optional<double> Dialect::number(std::string_view cell) const {
  std::string with_point;
  if (has_decimal_comma && cell.find(',') != std::string_view::npos) {
    with_point = cell;
    std::ranges::replace(with_point, ',', '.');
    cell = with_point;
  }
  if (cell.starts_with('+')) cell.remove_prefix(1);
  double value = 0;
  const auto [stop, error] = std::from_chars(cell.data(), cell.data() + cell.size(), value);
  if (error == std::errc() && stop == cell.data() + cell.size() && std::isfinite(value))
    return value;
  if (boost::iequals(cell, "true")) return 1;
  if (boost::iequals(cell, "false")) return 0;
  return std::nullopt;
}

std::string cell_text(std::string_view cell) {
  return boost::replace_all_copy(std::string(cell), "\"\"", "\"");
}

TableOutline read_table_outline(const File& file, const std::string& header) {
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
  TableOutline outline{find_dialect(sample), {}, false, {}};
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
      top.size() == typical.size() || (top.size() + 1 == typical.size() && !dialect.number(top[0]));
  const bool has_header =
      fits && (header == "auto" ? is_header(file, dialect, sample[first], typical, has_fractions)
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
  return outline;
}

}  // namespace dropcast
