#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dropcast {

/// Each operand is NAME=DIR,DIR...: a method and its finished runs. Writes compare.csv,
/// differences.csv, compare.tex and compare.html into `out`, and returns the tables as text.
std::string compare_methods(const std::vector<std::string>& operands,
                            const std::filesystem::path& out, bool overwrite);

}  // namespace dropcast
