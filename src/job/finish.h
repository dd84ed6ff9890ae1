#pragma once

#include "job/compiled_model.h"

namespace dropcast {

/// What the samples of each member say about some rows.
struct Estimates {
  std::vector<Estimate> sampled;
  std::vector<Estimate> plain;  ///< Empty unless the plain pass is scored.
};

/// The arrays for a batch, or for one part of its rows, on the host. If it `is_scored`, they
/// include what each member's own metrics need.
Arrays make_arrays(const CompiledModel& model, const Batch& batch, int64_t part,
                   const Estimates& estimates, bool is_scored);

/// Refuses an output that is not finite, naming its row.
void check_finite(const Settings& settings, const Estimates& estimates, const at::Tensor& row_ids);

}  // namespace dropcast
