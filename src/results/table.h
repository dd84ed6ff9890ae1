#pragma once

#include <string>
#include <vector>

#include "tasks/evaluate.h"

namespace dropcast {

/// The users' own words for their rows and classes.
struct Names {
  std::vector<std::string> classes;
  /// The names of the rows with these ids. Unset if they have none.
  std::function<std::vector<std::string>(const at::Tensor&)> rows;
};

/// A cell that a spreadsheet shows as this text, and never runs as a formula.
std::string csv_text(const std::string& text);

/// Writes one line for each row of the set, or for each of `positions` if there are any.
void write_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                 const Names& names, const Shape& positions = {});

/// The same lines as objects.
Json table_rows(const Task& task, const SetArrays& set, const Names& names, const Shape& positions);

/// One name on each line.
std::vector<std::string> read_class_names(const std::filesystem::path& path);

}  // namespace dropcast
