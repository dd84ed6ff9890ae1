#pragma once

#include <optional>

#include "model/graph.h"

namespace dropcast {

/// A row's tokens, in parts of equal length. The last part moves back to fit, so it may overlap.
struct Parts {
  int64_t n_tokens = 0;
  int64_t length = 0;  ///< Or 0, if a row is taken whole.

  bool divides_rows() const { return length > 0; }
  int64_t size() const { return divides_rows() ? ceil_div(n_tokens, length) : 1; }
  int64_t first_token(int64_t part) const { return std::min(part * length, n_tokens - length); }
  /// The part's share of [rows, tokens, ...], which may be undefined.
  at::Tensor of(const at::Tensor& rows, int64_t part) const {
    return divides_rows() && rows.defined() ? rows.narrow(1, first_token(part), length) : rows;
  }
  /// The tokens that no earlier part has.
  Range own_tokens(int64_t part) const { return Range{0, n_tokens}.piece(part, length); }
};

/// A graph whose output is [rows, tokens, very many], cut before the layer that makes it so wide.
struct CutGraph {
  Graph body;  ///< Its output is [rows, tokens, features].
  Graph tail;  ///< From one part of that to the same part of the output.
  Parts parts;
};

/// For a lifted graph. Gives nothing unless the output is large, and the graph shows it to come
/// from a linear layer through steps that take each token on its own.
std::optional<CutGraph> cut_tail(const Graph& graph);

}  // namespace dropcast
