#pragma once

#include <string>
#include <vector>

#include "tasks/scoring.h"

namespace dropcast {

/// The users' own words for their rows and classes.
struct Names {
  std::vector<std::string> classes;
  /// The names of the rows with these ids. Empty if they have none.
  std::function<std::vector<std::string>(const at::Tensor&)> rows;
};

/// Writes one line for each row of the set, or for each of `positions` if there are any.
void write_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                 const Names& names, const Shape& positions = {});

/// The same lines as objects.
Json table_rows(const Task& task, const SetArrays& set, const Names& names, const Shape& positions);

}  // namespace dropcast
