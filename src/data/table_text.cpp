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

bool is_grouped(std::string_view text, char sign) {
  if (text.starts_with('-') || text.starts_with('+')) text.remove_prefix(1);
  for (size_t i = 0; i < text.size(); ++i) {
    const bool is_digit = text[i] >= (i == 0 ? '1' : '0') && text[i] <= '9';
    if (i > 0 && (text.size() - i) % 4 == 0 ? text[i] != sign : !is_digit) return false;
  }
  return text.size() > 4 && text.size() % 4 != 0;
}

}  // namespace dropcast
