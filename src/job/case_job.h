#pragma once

#include "job/caller.h"

namespace dropcast {

/// As `run_job`, for settings that ask for cases.
bool run_cases(Cluster& cluster, const Settings& settings, const Caller& caller);

}  // namespace dropcast
