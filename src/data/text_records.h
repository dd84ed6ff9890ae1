#pragma once

#include <nlohmann/json.hpp>

#include "data/source.h"

namespace dropcast {

/// What `python -m dropcast.text` says of each row, as one JSON object on each line: any of "id",
/// "text", "text_pair", "target", "tokens_cut", and "words" with the "places" of their tokens.
class TextRecords {
 public:
  /// A source that is held has the file's bytes as its one row. Refuses another number of lines.
  TextRecords(const std::filesystem::path& path, const Sources& held, int64_t n_rows);

  nlohmann::json operator[](int64_t row) const { return nlohmann::json::parse(lines_[row]); }

 private:
  std::vector<std::string> lines_;
};

}  // namespace dropcast
