#pragma once

#include <cstdint>
#include <span>

namespace dropcast {

/// Matrices are stored in panels of this many columns, each [n_terms, kPanel].
constexpr int64_t kPanel = 64;

/// Many sums over subsets of the same scaled rows of a matrix: one subset for each sample.
struct SubsetSums {
  std::span<const int32_t> terms;  ///< The rows of the matrix that take part ...
  const float* scales = nullptr;   ///< ... and their factors.
  /// [words, terms + slack]: bit i of word w says whether sample `32 * w + i` has that term.
  const uint32_t* bits = nullptr;
  int64_t bits_stride = 0;
  int64_t n_samples = 0;

  const float* matrix = nullptr;
  int64_t term_stride = kPanel;
  int64_t panel_stride = 0;
  int64_t n_columns = 0;
  const float* bias = nullptr;  ///< Whole panels of it.
  bool has_relu = false;
  float* output = nullptr;  ///< [n_samples, n_columns]
};

/// The method of the Four Russians: it tabulates all 16 sums of each four terms, so that a sample
/// needs one addition where a matrix product needs four multiply-adds.
void add_subsets(const SubsetSums& sums);

}  // namespace dropcast
