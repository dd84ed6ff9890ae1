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
  bool sorts_by_length = false;
  int64_t gpu_bytes = 0;  ///< The card's total memory, or 0 on the CPU.
};

Tiling choose_tiling(const Plan& plan, const Workload& work);

}  // namespace dropcast
