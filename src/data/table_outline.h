#pragma once

#include "data/table_text.h"
#include "dropcast/settings.h"

namespace dropcast {

struct TableOutline {
  Dialect dialect;
  std::vector<std::string> names;  ///< One for each column. Their numbers from 0, without a header.
  bool has_index = false;          ///< The first column is one that pandas or R added.
  TextPosition first_row;
};

/// Works out the layout from the first records. Refuses one that can be read in two ways.
TableOutline read_table_outline(const File& file, const ReadSettings& settings);

}  // namespace dropcast
