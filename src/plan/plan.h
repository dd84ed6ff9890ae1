#pragma once

#include <optional>

#include "axes/trim.h"
#include "plan/analysis.h"
#include "plan/cost.h"

namespace dropcast {

/// How far a plan departs from the file's graph, from the most to the least.
enum class Rewrites : uint8_t {
  kAll,
  /// Rows and samples run together, and the shared part once for a row, all in ATen.
  kBatching,
  kNone,  ///< The plan is the reference.
};
constexpr std::array kRewritesNames = {"all", "batching", "none"};

struct PlanRequest {
  Rewrites rewrites = Rewrites::kAll;
  at::Device device = at::kCPU;
  int64_t n_samples = 1;                      ///< Per row on this rank, to weigh the rewrites by.
  bool ignores_padding = false;               ///< As `Task` says.
  at::ScalarType product_dtype = at::kFloat;  ///< For matrix products and convolutions.
  bool allows_tf32 = false;
};

/// How to sample one model on inputs of one shape.
struct Plan {
  Rewrites rewrites = Rewrites::kAll;
  /// As in `SplitGraph`. With `trimming`, their tiles need a length.
  Program shared;
  Program sampled;
  Cost shared_cost;
  Cost sampled_cost;
  std::optional<Trimming> trimming;

  bool takes_one_sample = false;     ///< A site without rows allows only one sample per tile.
  bool shares_work_in_tile = false;  ///< So a tile should have many samples of a row.

  int64_t full_length() const { return trimming ? trimming->full_length : 0; }
  /// Both parts in turn, at the full length.
  Tensors run(const Tensors& inputs, Tile tile) const;
};

/// A model that `runs_alone` gets no rewrites, whatever is asked.
Plan make_plan(const Analysis& analysis, const PlanRequest& request);

}  // namespace dropcast
