#include "data/table_text.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>
#include <charconv>
#include <cmath>

#include "support/errors.h"

namespace dropcast {
namespace {

constexpr int64_t kMostRecordBytes = 1 << 28;

std::string_view trimmed(std::string_view text) {
  while (!text.empty() && (text.front() == ' ' || text.front() == '\t')) text.remove_prefix(1);
  while (!text.empty() && (text.back() == ' ' || text.back() == '\t')) text.remove_suffix(1);
  return text;
}

constexpr size_t kNowhere = std::string_view::npos;

/// The end of the quoted cell that opens at `begin`, past its closing quote. A quote that is closed
/// in the middle of a cell opens none, and gives `begin`. One that the text does not close gives
/// `kNowhere`.
size_t skip_quoted(std::string_view text, size_t begin, char separator) {
  for (size_t quote = text.find('"', begin + 1); quote != kNowhere;
       quote = text.find('"', quote + 2)) {
    if (quote + 1 < text.size() && text[quote + 1] == '"') continue;
    const size_t next = separator == ' ' ? quote + 1 : text.find_first_not_of(' ', quote + 1);
    const bool ends_cell =
        next >= text.size() || text[next] == separator || text[next] == '\n' || text[next] == '\r';
    return ends_cell ? quote + 1 : begin;
  }
  return kNowhere;
}

/// Where the first record of `text` ends. If that is not the whole rest of the file, its size
/// stands for a record that may go on.
size_t find_record_end(std::string_view text, char separator, bool is_whole) {
  size_t line_end = 0;
  for (size_t from = 0; from < text.size();) {
    if (from >= line_end) {
      const std::string_view line = text.substr(0, text.find('\n', from));
      line_end = std::min(line.find('\r', from), line.size());
    }
    const size_t quote = text.substr(0, line_end).find('"', from);
    if (quote == kNowhere) return line_end;
    // A quote inside a cell, as in 5", opens nothing.
    const size_t before =
        separator == ' ' || quote == 0 ? quote - 1 : text.find_last_not_of(' ', quote - 1);
    const bool opens = before == kNowhere || text[before] == separator;
    const size_t end = opens ? skip_quoted(text, quote, separator) : quote;
    if (end == kNowhere && !is_whole) break;
    from = end == kNowhere || end == quote ? quote + 1 : end;
  }
  return text.size();
}

}  // namespace

bool Records::read_record() {
  for (int64_t n_wanted = 1 << 16;; n_wanted *= 4) {
    const std::string_view rest = std::string_view(buffer_).substr(next_.offset - buffer_offset_);
    size_t end = find_record_end(rest, dialect_.separator, false);
    const bool is_last = end + 1 >= rest.size() && next_.offset + std::ssize(rest) >= file_.size();
    if (is_last) end = find_record_end(rest, dialect_.separator, true);
    if (is_last || end + 1 < rest.size()) {
      position_ = next_;
      text_ = rest.substr(0, end);
      next_.offset += static_cast<int64_t>(
          std::min(rest.size(), end + (rest.substr(end).starts_with("\r\n") ? 2 : 1)));
      next_.line +=
          1 + (text_.find('\n') == std::string_view::npos ? 0 : std::ranges::count(text_, '\n'));
      return !rest.empty();
    }
    if (std::ssize(rest) > kMostRecordBytes)
      refuse("line {} of {} is longer than 256 MB, or has a quote that is not closed", next_.line,
             file_.path().string());
    buffer_ = file_.text_at(next_.offset, std::max(n_wanted, 4 * std::ssize(rest)));
    buffer_offset_ = next_.offset;
  }
}

bool Records::next() {
  while (read_record()) {
    if (text_.find_first_not_of(" \t,;|") != kNowhere &&
        !(dialect_.has_comments && is_comment(text_)))
      return true;
  }
  return false;
}

CellViews Dialect::split(std::string_view record) const {
  CellViews cells;
  cells.reserve(64);
  if (separator == ' ') record = trimmed(record);
  for (size_t begin = 0; begin <= record.size();) {
    while (begin < record.size() && record[begin] == ' ') ++begin;
    size_t end = begin < record.size() && record[begin] == '"'
                     ? skip_quoted(record, begin, separator)
                     : begin;
    const bool is_quoted = end != begin && end != kNowhere;
    if (!is_quoted) end = begin;
    while (end < record.size() && record[end] != separator) ++end;
    std::string_view cell = trimmed(record.substr(begin, end - begin));
    if (is_quoted) cell = trimmed(cell.substr(1, cell.size() - 2));
    cells.push_back(cell);
    begin = end + 1;
  }
  return cells;
}

bool Dialect::read_plain(std::string_view record, const std::vector<char>& wanted,
                         double* values) const {
  if (has_decimal_comma && record.find('.') != std::string_view::npos) return false;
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
  const char other_sign = has_decimal_comma ? '.' : ',';
  const bool has_other_sign = cell.find(other_sign) != std::string_view::npos;
  if (has_other_sign &&
      !(has_thousands &&
        is_grouped(cell.substr(0, cell.find(has_decimal_comma ? ',' : '.')), other_sign)))
    return std::nullopt;
  if (has_other_sign || (has_decimal_comma && cell.find(',') != std::string_view::npos)) {
    with_point = cell;
    std::erase(with_point, other_sign);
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

bool is_comment(std::string_view record) { return record == "#" || record.starts_with("# "); }

std::optional<double> any_number(std::string_view cell) {
  const std::optional<double> number = Dialect{',', false, true}.number(cell);
  return number ? number : Dialect{',', true, true}.number(cell);
}

bool is_grouped(std::string_view text, char sign) {
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_digit = text[i] >= (i == 0 ? '1' : '0') && text[i] <= '9';
    if (i > 0 && (text.size() - i) % 4 == 0 ? text[i] != sign : !is_digit) return false;
  }
  return text.size() > 4 && text.size() % 4 != 0;
}

}  // namespace dropcast
