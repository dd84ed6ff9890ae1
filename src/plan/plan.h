#pragma once

#include <optional>

#include "axes/trim.h"
#include "plan/analysis.h"
#include "plan/cost.h"
#include "plan/request.h"
#include "plan/tail.h"

namespace dropcast {

/// How to sample one model on inputs of one shape.
struct Plan {
  Rewrites rewrites = Rewrites::kAll;
  /// As in `SplitGraph`. With `trimming`, their tiles need a length.
  Program shared;
  Program sampled;
  /// If it has outputs, it makes the weights of one sample for all rows, and `sampled` takes them
  /// too.
  Program drawn;
  Cost shared_cost;
  Cost sampled_cost;
  /// If they divide the rows, `tail` makes each part's output from that of `sampled`.
  Parts parts;
  int64_t drawn_bytes = 0;  ///< Of one sample.
  Program tail;
  std::optional<Trimming> trimming;
  Arithmetic arithmetic = Arithmetic::kFloat;
  bool fuses_statistics = false;  ///< The measure may use its kernel.
  /// On a GPU: the sites whose dtype or shape the fast kernels don't take.
  std::vector<std::string> plain_sites;

  bool takes_one_sample = false;     ///< A site without rows allows only one sample per tile.
  bool shares_work_in_tile = false;  ///< So a tile should have many samples of a row.

  int64_t full_length() const { return trimming ? trimming->full_length : 0; }
  bool draws_weights() const { return !drawn.graph().outputs.empty(); }
  /// What `drawn` gives for each of the tile's samples.
  std::vector<Tensors> draw_weights(Tile tile) const;
  /// The outputs of `sampled`, given those.
  Tensors run_sampled(const Tensors& boundary, const std::vector<Tensors>& weights,
                      Tile tile) const;
  /// The outputs for one of the `parts`, given those of `sampled`.
  Tensors run_tail(Tensors sampled_outputs, int64_t part, const Tile& tile) const;
  /// The shared and the sampled part in turn, at the full length.
  Tensors run(const Tensors& inputs, Tile tile) const;
};

/// A model that `runs_alone` gets no rewrites, whatever is asked.
Plan make_plan(const Analysis& analysis, PlanRequest request);

}  // namespace dropcast
