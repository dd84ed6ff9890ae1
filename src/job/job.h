#pragma once

#include <atomic>

#include "cluster/world.h"
#include "dropcast/settings.h"

namespace dropcast {

/// Collective. Runs the job, and returns false if it stopped on request and can be resumed.
/// An error before or after the steps is thrown on every rank. One during them ends the processes,
/// unless there is only one.
bool run_job(const World& world, const Settings& settings, const std::atomic<bool>& wants_to_stop);

/// Collective. One line for each rank: where it would compute.
std::string list_devices(const World& world, const Settings& settings);

/// What dropcast sees in a model. It uses the first rows of the inputs if any are given.
std::string inspect_model(const Settings& settings, bool shows_graph);

}  // namespace dropcast
