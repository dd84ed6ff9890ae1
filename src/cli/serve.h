#pragma once

#include <atomic>

#include "cluster/group.h"

namespace dropcast {

/// Collective. Runs the jobs of the Python process that has started these ranks, until it hangs up.
/// Rank 0 reads its host, its port and a secret from standard input.
void serve(const Group& ranks, std::atomic<bool>& wants_to_stop);

}  // namespace dropcast
