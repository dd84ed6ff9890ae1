#include "data/row_list.h"

#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <charconv>

#include "data/npy.h"
#include "data/table_text.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::vector<std::string> words(const std::string& text, const char* separators) {
  std::vector<std::string> parts;
  boost::split(parts, text, boost::is_any_of(separators));
  std::erase(parts, "");
  return parts;
}

/// One list, down the file or along one line, after an optional title.
at::Tensor read_text(const File& file) {
  const std::string text = file.text();
  std::vector<double> numbers;
  size_t n_lines = 0;
  bool has_columns = false;
  bool is_first = true;
  bool takes_first_column = false;
  // In a table, a quoted id may hold a line break.
  const size_t separator = text.find_first_of(",;\t");
  const Dialect dialect{separator == std::string::npos ? ',' : text[separator]};
  for (Records lines(file, dialect, {file.text_offset(), 1}); lines.next();) {
    std::vector<std::string> cells = words(std::string(lines.text()), " \t,;[]\"");
    if (cells.empty() || cells[0].starts_with('#')) continue;
    if (std::exchange(is_first, false) &&
        std::isalpha(static_cast<unsigned char>(cells[0][0])) != 0) {
      // In the tables that dropcast writes, the first column has the rows.
      takes_first_column = cells.size() > 1 && cells[0] == "row";
      continue;
    }
    if (takes_first_column) cells.resize(1);
    ++n_lines;
    has_columns |= cells.size() > 1;
    for (const std::string& cell : cells) {
      const char* end = cell.data() + cell.size();
      const auto [stop, error] = std::from_chars(cell.data(), end, numbers.emplace_back());
      if (stop != end || error != std::errc()) {
        refuse("{} holds {:?}, which is not a row index", file.path().string(), cell.substr(0, 40));
      }
    }
  }
  if (has_columns && n_lines > 1 && text.find('[') == std::string::npos) {
    refuse("{} has several columns. Give one list of row indices", file.path().string());
  }
  return at::tensor(numbers, at::kDouble);
}

at::Tensor read_array(const Source& source, const std::filesystem::path& path, int64_t n_rows) {
  const at::Tensor values = source.read({0, source.n_rows()}).squeeze();
  if (values.dim() > 1 || (source.dtype() == at::kBool && values.numel() != n_rows)) {
    refuse("{} has the shape {}. Give one list of row indices, or {} flags", path.string(),
           shape_text(source.shape()), n_rows);
  }
  return (source.dtype() == at::kBool ? values.flatten().nonzero() : values)
      .flatten()
      .to(at::kDouble);
}

at::Tensor read_numbers(const std::filesystem::path& path, int64_t n_rows, const Sources& held) {
  if (held.contains(path)) return read_array(*held.at(path), path, n_rows);
  const auto file = std::make_shared<const File>(File::read(path, "rows"));
  if (!is_npy(Bytes::of(file))) return read_text(*file);
  return read_array(*open_source(path, {"rows"}), path, n_rows);
}

}  // namespace

at::Tensor read_row_list(const std::filesystem::path& path, int64_t n_rows, const Sources& held) {
  const at::Tensor rows = read_numbers(path, n_rows, held);
  if (rows.numel() == 0) refuse("{} lists no rows", path.string());
  const int64_t bad = first_flagged_row((rows < 0) | (rows >= n_rows) | (rows != rows.floor()));
  if (bad >= 0) {
    refuse("{} lists row {}, but the input's rows are 0 to {}", path.string(),
           rows[bad].item<double>(), n_rows - 1);
  }
  const at::Tensor sorted = std::get<0>(rows.sort());
  const int64_t twice = first_flagged_row(sorted.diff() == 0);
  if (twice >= 0) refuse("{} lists row {} twice", path.string(), sorted[twice].item<double>());
  return rows.to(at::kLong);
}

}  // namespace dropcast
