#include "results/table.h"

#include <fmt/compile.h>

#include "support/csv.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// A column as numbers or as text.
struct Cells {
  std::string name;
  at::Tensor numbers;
  std::vector<std::string> texts;
};

std::vector<Cells> read_cells(const Task& task, const SetArrays& set, const Names& names,
                              Range rows) {
  const at::Tensor ids = set.read("rows", rows);
  std::vector<Cells> cells{{"row", ids, {}}};
  if (auto texts = names.rows(ids); !texts.empty()) cells.push_back({"name", {}, std::move(texts)});
  for (const Column& column : read_columns(task, set, rows)) {
    at::ScalarType dtype = column.values.is_floating_point() ? at::kFloat : at::kLong;
    if (column.values.scalar_type() == at::kDouble && column.direction == 0) dtype = at::kDouble;
    cells.push_back({column.name, column.values.to(dtype).contiguous(), {}});
    if (!column.holds_classes || names.classes.empty()) continue;
    Cells named{column.name + "_name", {}, {}};
    for (int64_t i = 0; i < rows.size(); ++i) {
      const int64_t index = cells.back().numbers.const_data_ptr<int64_t>()[i];
      named.texts.push_back(index >= 0 && index < std::ssize(names.classes) ? names.classes[index]
                                                                            : "");
    }
    cells.push_back(std::move(named));
  }
  return cells;
}

void append_lines(const std::vector<Cells>& columns, fmt::memory_buffer& text) {
  const auto out = fmt::appender(text);
  for (int64_t i = 0; i < columns[0].numbers.numel(); ++i) {
    for (const Cells& cells : columns) {
      if (!cells.numbers.defined()) {
        text.append(csv_text(cells.texts[i]));
      } else if (const void* data = cells.numbers.const_data_ptr();
                 cells.numbers.element_size() == 4) {
        fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const float*>(data)[i]);
      } else if (cells.numbers.is_floating_point()) {
        fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const double*>(data)[i]);
      } else {
        fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const int64_t*>(data)[i]);
      }
      text.push_back(&cells == &columns.back() ? '\n' : ',');
    }
  }
}

}  // namespace

void write_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                 const Names& names, const Shape& positions) {
  const File file = File::update(path);
  file.resize(0);
  int64_t n_written = 0;
  fmt::memory_buffer text;
  const auto write = [&](Range rows) {
    const std::vector<Cells> columns = read_cells(task, set, names, rows);
    text.clear();
    if (n_written == 0) {
      fmt::format_to(fmt::appender(text), "{}\n", fmt::join(collect(columns, &Cells::name), ","));
    }
    append_lines(columns, text);
    file.write_at(n_written, text.data(), std::ssize(text));
    n_written += std::ssize(text);
  };
  if (positions.empty()) set.for_each_chunk(write);
  for (const int64_t position : positions) write({position, position + 1});
  file.sync();
}

Json table_rows(const Task& task, const SetArrays& set, const Names& names,
                const Shape& positions) {
  Json rows = Json::array();
  for (const int64_t position : positions) {
    Json& row = rows.emplace_back();
    for (const Cells& cells : read_cells(task, set, names, {position, position + 1})) {
      if (!cells.numbers.defined()) {
        row[cells.name] = cells.texts[0];
      } else if (cells.numbers.is_floating_point()) {
        row[cells.name] = cells.numbers.item<double>();
      } else {
        row[cells.name] = cells.numbers.item<int64_t>();
      }
    }
  }
  return rows;
}

}  // namespace dropcast
