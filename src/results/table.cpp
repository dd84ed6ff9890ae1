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
using CellColumns = std::vector<Cells>;

void add_cells(CellColumns& cells, const Column& column, const Names& names) {
  at::ScalarType dtype = column.values.is_floating_point() ? at::kFloat : at::kLong;
  if (column.values.scalar_type() == at::kDouble && column.direction == 0) dtype = at::kDouble;
  cells.push_back({column.name, column.values.to(dtype).contiguous(), {}});
  if (!column.holds_classes || names.classes.empty()) return;
  Cells named{column.name + "_name", {}, {}};
  for (int64_t i = 0; i < column.values.numel(); ++i) {
    const int64_t index = cells.back().numbers.const_data_ptr<int64_t>()[i];
    named.texts.push_back(index >= 0 && index < std::ssize(names.classes) ? names.classes[index]
                                                                          : "");
  }
  cells.push_back(std::move(named));
}

std::vector<nlohmann::json> records_of(const Names& names, const at::Tensor& ids) {
  std::vector<nlohmann::json> records;
  for (int64_t i = 0; names.texts && i < ids.numel(); ++i)
    records.push_back((*names.texts)[ids.const_data_ptr<int64_t>()[i]]);
  return records;
}

CellColumns read_cells(const Task& task, const SetArrays& set, const Names& names, Range rows) {
  const at::Tensor ids = set.read("rows", rows);
  const std::vector<nlohmann::json> records = records_of(names, ids);
  CellColumns cells{{"row", ids, {}}};
  const auto add_texts = [&](const char* key, const char* name) {
    if (records.empty() || !(*names.texts)[0].contains(key)) return;
    cells.push_back({name, {}, collect(records, [&](const nlohmann::json& record) {
                       const nlohmann::json value = record.value(key, nlohmann::json(""));
                       return value.is_string() ? value.get<std::string>() : value.dump();
                     })});
  };
  add_texts("id", "name");
  if (auto texts = names.rows(ids); !texts.empty() && cells.size() == 1)
    cells.push_back({"name", {}, std::move(texts)});
  for (const Column& column : read_columns(task, set, rows)) add_cells(cells, column, names);
  for (const char* key : {"tokens_cut", "text", "text_pair", "target"}) add_texts(key, key);
  return cells;
}

CellColumns read_word_cells(const Task& task, const SetArrays& set, const Names& names,
                            Range rows) {
  const at::Tensor ids = set.read("rows", rows);
  const Columns columns = task.token_columns(set, rows);
  Shape positions;
  Shape numbers;
  Shape places;
  std::vector<std::string> words;
  for (int64_t position = 0; const nlohmann::json& record : records_of(names, ids)) {
    for (int64_t i = 0; record.contains("words") && i < std::ssize(record["words"]); ++i) {
      positions.push_back(position);
      numbers.push_back(i);
      places.push_back(record.at("places").at(i));
      words.push_back(record["words"][i]);
    }
    ++position;
  }
  const at::Tensor lines = at::tensor(positions, at::kLong);
  CellColumns cells{{"row", ids.index({lines}), {}},
                    {"place", at::tensor(numbers, at::kLong), {}},
                    {"word", {}, words}};
  for (Column column : columns) {
    column.values = column.values.index({lines, at::tensor(places, at::kLong)});
    add_cells(cells, column, names);
  }
  return cells;
}

class TableFile {
 public:
  explicit TableFile(const std::filesystem::path& path) : file_(File::update(path)) {
    file_.resize(0);
  }

  void append(const CellColumns& columns) {
    text_.clear();
    if (n_written_ == 0)
      fmt::format_to(fmt::appender(text_), "{}\n", fmt::join(collect(columns, &Cells::name), ","));
    for (int64_t i = 0; i < columns[0].numbers.numel(); ++i) {
      for (const Cells& cells : columns) {
        append_cell(cells, i);
        text_.push_back(&cells == &columns.back() ? '\n' : ',');
      }
    }
    file_.write_at(n_written_, text_.data(), std::ssize(text_));
    n_written_ += std::ssize(text_);
  }

  void sync() const { file_.sync(); }

 private:
  void append_cell(const Cells& cells, int64_t i) {
    const auto out = fmt::appender(text_);
    if (!cells.numbers.defined()) {
      text_.append(csv_text(cells.texts[i]));
    } else if (const void* data = cells.numbers.const_data_ptr();
               cells.numbers.element_size() == 4) {
      fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const float*>(data)[i]);
    } else if (cells.numbers.is_floating_point()) {
      fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const double*>(data)[i]);
    } else {
      fmt::format_to(out, FMT_COMPILE("{}"), static_cast<const int64_t*>(data)[i]);
    }
  }

  File file_;
  int64_t n_written_ = 0;
  fmt::memory_buffer text_;
};

Json as_objects(const CellColumns& columns) {
  Json objects = Json::array();
  for (int64_t i = 0; i < columns[0].numbers.numel(); ++i) {
    Json& object = objects.emplace_back();
    for (const Cells& cells : columns) {
      if (!cells.numbers.defined()) {
        object[cells.name] = cells.texts[i];
      } else if (cells.numbers.is_floating_point()) {
        object[cells.name] = cells.numbers[i].item<double>();
      } else {
        object[cells.name] = cells.numbers[i].item<int64_t>();
      }
    }
  }
  return objects;
}

}  // namespace

void write_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                 const Names& names, const Shape& positions) {
  TableFile file(path);
  const auto write = [&](Range rows) { file.append(read_cells(task, set, names, rows)); };
  if (positions.empty()) set.for_each_chunk(write);
  for (const int64_t position : positions) write({position, position + 1});
  file.sync();
}

void write_word_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                      const Names& names) {
  TableFile file(path);
  for_each_chunk(set[set.has("padding") ? "padding" : "mean"],
                 [&](Range rows) { file.append(read_word_cells(task, set, names, rows)); });
  file.sync();
}

Json table_rows(const Task& task, const SetArrays& set, const Names& names,
                const Shape& positions) {
  Json rows = Json::array();
  for (const int64_t position : positions) {
    const Range row{position, position + 1};
    rows.push_back(as_objects(read_cells(task, set, names, row))[0]);
    if (names.texts && !task.word_table().empty())
      rows.back()["words"] = as_objects(read_word_cells(task, set, names, row));
  }
  return rows;
}

}  // namespace dropcast
