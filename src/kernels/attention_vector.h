#pragma once

#include "random/draw.h"
#include "support/range.h"

namespace dropcast {

/// Attention with dropout on the CPU, for matrices that lie as those of the weights in `draw` do.
/// An item is a few queries of one matrix of one row, for all samples, whose weights stay in cache.
struct VectorAttention {
  static constexpr int64_t kQueries = 48;

  Draw draw;
  Drop drop;
  int64_t n_queries = 0;
  int64_t n_keys = 0;
  int64_t width = 0;        ///< Of a query.
  int64_t value_width = 0;  ///< A multiple of 16.
  bool is_causal = false;
  /// Matrices whose lines are dense.
  struct Matrices {
    float* first = nullptr;
    const int64_t* offsets = nullptr;
    int64_t line_stride = 0;

    float* line(int64_t matrix, int64_t index) const {
      return first + offsets[matrix] + index * line_stride;
    }
  };
  Matrices queries;
  const float* keys = nullptr;  ///< Scaled, transposed, and padded to a multiple of 16.
  Matrices values;
  Matrices output;

  const float* bias = nullptr;            ///< Null for none.
  const int64_t* bias_offsets = nullptr;  ///< For each matrix.
  int64_t bias_stride = 0;                ///< From one query to the next.
  float blind_result = 0;                 ///< For a query that may look at no key.

  int64_t n_inner_matrices() const { return draw.n_inner / n_queries / n_keys; }
  int64_t n_items() const {
    return draw.n_outer * draw.n_rows * n_inner_matrices() * ceil_div(n_queries, kQueries);
  }
};

/// Writes the columns of some lines as lines, each with zeros up to a multiple of 16.
void transpose_scaled(const float* lines, int64_t stride, int64_t n_lines, int64_t width,
                      float scale, float* output);

void attend_vector(const VectorAttention& attention, Range items);

}  // namespace dropcast
