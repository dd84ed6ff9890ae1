#pragma once

#include <string>
#include <vector>

#include "data/text_records.h"
#include "tasks/scoring.h"

namespace dropcast {

/// The users' own words for their rows and classes.
struct Names {
  std::vector<std::string> classes;
  /// The names of the rows with these ids. Empty if they have none.
  std::function<std::vector<std::string>(const at::Tensor&)> rows;
  std::shared_ptr<const TextRecords> texts;  ///< Or null.
};

/// Writes one line for each row of the set, or for each of `positions` if there are any.
void write_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                 const Names& names, const Shape& positions = {});

/// Writes one line for each word of the texts, with the task's columns at its token.
void write_word_table(const std::filesystem::path& path, const Task& task, const SetArrays& set,
                      const Names& names);

/// The lines of rows as objects, each with its "words" if the task has a table of them.
Json table_rows(const Task& task, const SetArrays& set, const Names& names, const Shape& positions);

}  // namespace dropcast
