// Some columns of a table, as numbers.

#include <utf8proc.h>

#include <boost/algorithm/string.hpp>
#include <map>

#include "data/formats.h"
#include "data/table_outline.h"
#include "support/errors.h"

namespace dropcast {
namespace {

bool is_utf8(std::string_view text) {
  const auto* bytes = reinterpret_cast<const utf8proc_uint8_t*>(text.data());
  return std::ranges::all_of(text, [](char byte) { return (byte & 0x80) == 0; }) ||
         utf8proc_decompose(bytes, std::ssize(text), nullptr, 0, UTF8PROC_STABLE) >= 0;
}

class Table final : public Source {
 public:
  Table(FilePtr file, const Location& location, const ReadRequest& request)
      : file_(std::move(file)), outline_(read_table_outline(*file_, request.settings)) {
    if (!request.settings.id_column.empty() && request.role == "input") {
      id_column_ = find_column(request.settings.id_column);
    } else if (outline_.has_index) {
      id_column_ = 0;
    }
    choose_columns(location.key, request);
    for (const std::string& name : request.class_names) {
      const auto [named, is_new] = classes_.emplace(name, n_classes_++);
      if (!is_new) named->second = kSeveralClasses;
    }
    index_rows();
    if (columns_.size() == 1) numbers_are_names_ = finds_numbers_as_names();
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return at::kDouble; }
  bool is_flat() const override { return true; }
  std::vector<FilePtr> files() const override { return {file_}; }
  std::string digest() const override {
    return fmt::format("{} {} {}{}", file_->digest(), outline_.first_row.line, columns_,
                       numbers_are_names_ ? " names" : "");
  }

  at::Tensor read(Range rows) const override {
    at::Tensor values = at::empty({rows.size(), shape_[1]}, at::kDouble);
    auto* next = values.data_ptr<double>();
    std::vector<char> wanted(outline_.names.size());
    for (const size_t column : columns_) wanted[column] = 1;
    std::vector<double> row(wanted.size());
    for_each_row(rows, [&](const Records& record) {
      if (numbers_are_names_ || !outline_.dialect.read_plain(record.text(), wanted, row.data())) {
        const auto cells = split(record);
        for (const size_t column : columns_)
          row[column] = to_number(cells[column], record.position().line, column);
      }
      for (const size_t column : columns_) *next++ = row[column];
    });
    return values;
  }

  std::vector<std::string> row_names(Range rows) const override {
    std::vector<std::string> names;
    if (!id_column_) return names;
    for_each_row(rows, [&](const Records& record) {
      names.push_back(cell_text(split(record)[*id_column_]));
    });
    return names;
  }

 private:
  static constexpr int64_t kIndexBytes = 1 << 16;
  /// For a name that repeats, as ImageNet's "crane" does.
  static constexpr int kSeveralClasses = -1;

  std::string path() const { return file_->path().string(); }

  size_t find_column(const std::string& name) const {
    for (const bool is_exact : {true, false}) {
      const auto matches = [&](const std::string& other) {
        return is_exact ? other == name : boost::iequals(other, name);
      };
      const auto n_found = std::ranges::count_if(outline_.names, matches);
      if (n_found > 1) refuse("{} has several columns named {}", path(), name);
      if (n_found == 1)
        return std::ranges::find_if(outline_.names, matches) - outline_.names.begin();
    }
    if (const auto& others = outline_.second_names; std::ranges::count(others, name) == 1)
      return std::ranges::find(others, name) - others.begin();
    refuse("{} has no column {:?}. It has: {}", path(), name, some_names(outline_.names));
  }

  /// "a,b,c", where an item may be a span, "a..c".
  std::vector<size_t> find_columns(const std::string& list) const {
    if (list.empty()) return {};
    if (std::ranges::count(outline_.names, list) > 0) return {find_column(list)};
    std::vector<std::string> items;
    std::vector<size_t> columns;
    for (const std::string& item : boost::split(items, list, boost::is_any_of(","))) {
      const size_t dots =
          std::ranges::count(outline_.names, item) > 0 ? std::string::npos : item.find("..");
      const size_t first = find_column(boost::trim_copy(item.substr(0, dots)));
      const size_t last = dots == std::string::npos ? first : find_column(item.substr(dots + 2));
      if (last < first) refuse("the span {} runs backwards in {}", item, path());
      for (size_t column = first; column <= last; ++column) columns.push_back(column);
    }
    return columns;
  }

  void choose_columns(const std::string& key, const ReadRequest& request) {
    columns_ = find_columns(key);
    const std::vector<size_t> taken = find_columns(request.taken_columns);
    for (size_t column = 0; key.empty() && column < outline_.names.size(); ++column) {
      const bool is_index = column == 0 && outline_.has_index;
      // Excel may end every line with a separator.
      const bool is_spare =
          column > 0 && column + 1 == outline_.names.size() && outline_.names[column].empty();
      if (!is_index && !is_spare && column != id_column_ && std::ranges::count(taken, column) == 0)
        columns_.push_back(column);
    }
  }

  void check_id(const Records& record) const {
    if (is_utf8(record.text()) || is_utf8(split(record)[*id_column_])) return;
    refuse("the id on line {} of {} is not UTF-8. Save the table as UTF-8", record.position().line,
           path());
  }

  void index_rows() {
    int64_t n_rows = 0;
    int64_t indexed = -kIndexBytes;
    for (Records records(*file_, outline_.dialect, outline_.first_row); records.next(); ++n_rows) {
      if (id_column_) check_id(records);
      if (records.position().offset < indexed + kIndexBytes) continue;
      starts_[n_rows] = records.position();
      indexed = records.position().offset;
    }
    shape_ = {n_rows, std::ssize(columns_)};
    for_each_row({n_rows - 1, n_rows}, [&](const Records& last) {
      const std::string first = cell_text(outline_.dialect.split(last.text())[0]);
      if (!boost::iequals(first, "total") && !boost::iequals(first, "grand total") &&
          !boost::iequals(first, "sum"))
        return;
      refuse(
          "line {} of {} starts with {:?}, so it looks like a sum and not a row. Remove or rename "
          "it",
          last.position().line, path(), first);
    });
  }

  /// Where classes are called 1, 2, 3, a label 1 may be a name or a class's number.
  bool finds_numbers_as_names() const {
    const auto is_other_number = [&](const auto& named) {
      return outline_.dialect.number(named.first).value_or(named.second) != named.second;
    };
    if (std::ranges::none_of(classes_, is_other_number)) return false;
    bool fits_names = true;
    bool fits_numbers = true;
    bool differs = false;
    for_each_row({0, n_rows()}, [&](const Records& record) {
      const std::string_view cell = split(record)[columns_[0]];
      const auto named = classes_.find(cell_text(cell));
      const double number = outline_.dialect.number(cell).value_or(-1);
      fits_names &= named != classes_.end();
      fits_numbers &= number >= 0 && number < n_classes_;
      differs |= named != classes_.end() && is_other_number(*named);
    });
    if (differs && fits_names == fits_numbers) {
      refuse(
          "the labels in {} could be the names in --class-names, or class numbers from 0. Give "
          "the names a letter, or give class numbers as an array",
          path());
    }
    return differs && fits_names;
  }

  template <typename Visit>
  void for_each_row(Range rows, const Visit& visit) const {
    const auto start = std::prev(starts_.upper_bound(rows.begin));
    Records records(*file_, outline_.dialect, start->second);
    for (int64_t row = start->first; row < rows.end; ++row) {
      if (!records.next()) refuse("{} has changed while it was being read", path());
      if (row >= rows.begin) visit(records);
    }
  }

  std::vector<std::string_view> split(const Records& record) const {
    std::vector<std::string_view> cells = outline_.dialect.split(record.text());
    if (cells.size() != outline_.names.size()) {
      refuse("line {} of {} has {} cells, where the table has {} columns", record.position().line,
             path(), cells.size(), outline_.names.size());
    }
    return cells;
  }

  double to_number(std::string_view cell, int64_t line, size_t column) const {
    if (!classes_.empty()) {
      if (const auto named = classes_.find(cell_text(cell));
          named != classes_.end() && (numbers_are_names_ || !outline_.dialect.number(cell))) {
        if (named->second != kSeveralClasses) return named->second;
        refuse("line {} of {} has the label {:?}, which names several classes. Give its number",
               line, path(), cell);
      }
    }
    if (const auto number = outline_.dialect.number(cell)) return *number;
    const std::string& name = outline_.names[column];
    const bool has_signs = any_number(cell).has_value();
    refuse("line {}, column {}{} of {} is {}{}", line, column + 1,
           name == std::to_string(column) ? "" : " (" + name + ")", path(),
           cell.empty() ? "empty" : fmt::format("{:?}, not a number", cell.substr(0, 40)),
           has_signs ? ". --decimal names the decimal sign, and allows the other between thousands"
                     : "");
  }

  FilePtr file_;
  TableOutline outline_;
  std::optional<size_t> id_column_;
  std::vector<size_t> columns_;
  std::map<std::string, int> classes_;
  int n_classes_ = 0;
  bool numbers_are_names_ = false;
  std::map<int64_t, TextPosition> starts_;  ///< Of some rows, to begin reading from.
  Shape shape_;
};

}  // namespace

std::unique_ptr<Source> open_table(const FilePtr& file, const Location& location,
                                   const ReadRequest& request) {
  if (file->text_at(0, 4096).find('\0') != std::string::npos) {
    refuse(
        "the {} file {} is in no format that dropcast reads: .npy, .npz, .safetensors, torch.save, "
        "HDF5, JPEG, PNG, NIfTI, or a table in UTF-8 (not UTF-16)",
        request.role, location.path.string());
  }
  return std::make_unique<Table>(file, location, request);
}

}  // namespace dropcast
