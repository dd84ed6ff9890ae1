// The checks of a new plan, on a job's first rows. Those are on the host, in the member's order.

#pragma once

#include "job/compiled_model.h"

namespace dropcast {

/// What the audit finds, or nothing.
std::string audit_first_rows(const Member& member, const Batch& rows, const Precision& precision);

Rounding gauge_first_rows(const Member& member, const Batch& rows, int64_t n_samples);

/// Whether its tiles can run as CUDA graphs.
bool replays_first_rows(const Member& member, const Batch& rows);

}  // namespace dropcast
