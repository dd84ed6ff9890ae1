#pragma once

#include <cmath>
#include <cstdint>

namespace dropcast {

/// A small matrix product whose operands stay in cache, without a library's cost for each call.
struct Gemm {
  int64_t n_rows = 0;
  int64_t n_terms = 0;
  int64_t n_columns = 0;  ///< `right` is read up to the next multiple of 16.
  const float* left = nullptr;
  int64_t left_stride = 0;
  const float* right = nullptr;
  int64_t right_stride = 0;
  float* output = nullptr;
  int64_t output_stride = 0;

  /// Some terms, which start that far into both operands.
  struct Part {
    int64_t left = 0;
    int64_t right = 0;
    int64_t n_terms = 0;
  };
  /// If set, the sum is over these, which may be none, in place of the `n_terms`.
  const Part* parts = nullptr;
  int64_t n_parts = 0;
  const float* bias = nullptr;  ///< If set, it is added to each row.
  /// The results are then clamped to these. A NaN stays one.
  float low = -INFINITY;
  float high = INFINITY;
};

void multiply(const Gemm& gemm);

/// The same with a diagonal matrix for each part, of which `right` has the diagonal. So `left` has
/// columns too, and is read as far as `right` is.
void multiply_diagonals(const Gemm& gemm);

}  // namespace dropcast
