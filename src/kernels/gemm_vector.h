#pragma once

#include <cstdint>

namespace dropcast {

/// A small matrix product whose operands stay in cache, without a library's cost for each call.
struct Gemm {
  int64_t n_rows = 0;
  int64_t n_terms = 0;
  int64_t n_columns = 0;  ///< A multiple of 16.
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
  /// If there are any, the sum is over these in place of the `n_terms`.
  const Part* parts = nullptr;
  int64_t n_parts = 0;
};

void multiply(const Gemm& gemm);

}  // namespace dropcast
