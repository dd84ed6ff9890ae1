#pragma once

#include "data/table_text.h"
#include "dropcast/settings.h"

namespace dropcast {

struct TableOutline {
  Dialect dialect;
  std::vector<std::string> names;  ///< One for each column. Their numbers from 0, without a header.
  /// From a second line of words. It has units, or else the names, if the first line is a title.
  std::vector<std::string> second_names;
  bool has_index = false;  ///< The first column is one that pandas or R added.
  TextPosition first_row;
};

/// Works out the layout from the first records. Refuses one that can be read in two ways.
TableOutline read_table_outline(const File& file, const ReadSettings& settings);

}  // namespace dropcast
