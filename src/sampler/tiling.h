#pragma once

#include "plan/plan.h"

namespace dropcast {

/// How much runs at once. Sizes depend on the plan and on total memory, never on free memory or on
/// timing, so that the same command gives the same bytes.
struct Tiling {
  int64_t batch_rows = 1;   ///< Rows in one step of the job.
  int64_t shared_rows = 1;  ///< Rows in one run of the shared part.
  int64_t tile_rows = 1;
  int64_t tile_samples = 1;
  /// The ranks of a group divide the shared part by rows and all-gather the boundary values.
  bool divides_shared = false;
  /// Up to this many rows times samples, launching a tile takes longer than computing it, so it
  /// runs as a CUDA graph.
  int64_t replayed_items = 0;
  /// Each tile runs the shared part too, at the length of its longest row.
  bool trims = false;
  /// Drawn weights serve several tiles, so they are worth keeping.
  bool keeps_weights = false;
};

struct Workload {
  int64_t n_rows = 1;     ///< Of this rank's row group.
  int64_t n_samples = 1;  ///< The largest share of a rank.
  int64_t input_row_bytes = 0;
  int64_t n_features = 1;
  int64_t batch_rows = 0;  ///< As the user asked, or 0.
  int n_threads = 1;
  int group_size = 1;
  int64_t run_samples = 1;  ///< The most that are drawn before the statistics are looked at.
  int64_t gpu_bytes = 0;    ///< A rank's share of its card's total memory, or 0 on the CPU.
};

Tiling choose_tiling(const Plan& plan, const Workload& work);

/// The rows of a tile when only `n_samples` are drawn.
int64_t rows_in_tile(const Tiling& tiling, int64_t n_samples);

/// Halves what ran at once for `n_rows` and `n_samples`, which is 0 for the shared part. Gives
/// nothing if that was one sample of one row.
std::optional<Tiling> shrink_tiling(Tiling tiling, int64_t n_rows, int64_t n_samples);

}  // namespace dropcast
