#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace dropcast {

/// Compares finished runs of one job on different numbers of ranks. Writes scaling.csv and
/// scaling.svg into `out`, and returns the table. Refuses runs whose results disagree.
std::string study_scaling(const std::vector<std::string>& folders, const std::filesystem::path& out,
                          bool overwrite);

}  // namespace dropcast
