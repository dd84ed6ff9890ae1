#pragma once

#include <filesystem>

#include "data/source.h"

namespace dropcast {

/// The int64 indices in a `--rows` file: a .npy of integers or of one flag for each row, or text.
/// They must be distinct and below `n_rows`.
at::Tensor read_row_list(const std::filesystem::path& path, int64_t n_rows,
                         const Sources& held = {});

}  // namespace dropcast
