#pragma once

#include <boost/algorithm/string/replace.hpp>
#include <string>

namespace dropcast {

/// A cell that a spreadsheet shows as this text, and never runs as a formula.
inline std::string csv_text(const std::string& text) {
  std::string inert = text.find_first_of("=+-@\t\r") == 0 ? "'" + text : text;
  if (inert.find_first_of(",;\"\t\r\n") == std::string::npos) return inert;
  return '"' + boost::replace_all_copy(inert, "\"", "\"\"") + '"';
}

}  // namespace dropcast
