#pragma once

#include "model/graph.h"

namespace dropcast {

/// Which tokens of a model's first output, along axis 1, are padding.
struct Padding {
  size_t input = 0;        ///< It is [rows, tokens], and marks them ...
  double value = 0;        ///< ... with this.
  bool is_at_end = false;  ///< Only the run at a row's end counts.

  /// bool [rows, tokens].
  at::Tensor flags(const Tensors& inputs) const;
};

struct PaddingFinding {
  std::optional<Padding> padding;
  /// Without that: an input and a value that may well mark it, as "ids=0".
  std::string suspect;
  /// The output is a vector, which may be as long as the tokens by chance.
  bool may_be_chance = false;

  /// Refuses a `suspect`, whose padding would count in the metrics.
  void require_certain() const;
};

/// `asked` is as `--padding` has it. `names` are those of the canonical graph's inputs. The graph
/// is lifted if it `is_lifted`.
PaddingFinding find_padding(const Graph& graph, bool is_lifted,
                            const std::vector<std::string>& names, const Shape& output_row,
                            const std::string& asked);

}  // namespace dropcast
