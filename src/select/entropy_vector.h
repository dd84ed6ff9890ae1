#pragma once

#include <cstdint>

namespace dropcast {

/// Adds to each line's sum the weighted sum of -p log p over its `width` probabilities, which is a
/// multiple of 16.
void add_weighted_entropies(const float* lines, int64_t n_lines, int64_t width,
                            const float* weights, double* sums);

}  // namespace dropcast
