#pragma once

#include "dropcast/settings.h"
#include "job/caller.h"

namespace dropcast {

/// Collective. Runs the job, and returns false if it stopped on request and can be resumed.
/// An error before or after the steps is thrown on every rank. One during them ends the processes,
/// unless there is only one.
bool run_job(const World& world, Settings settings, const Caller& caller);
/// The same on ranks that are placed already, for settings that are checked and the same on all.
bool run_job(Cluster& cluster, const Settings& settings, const Caller& caller);

/// Collective. One line for each rank: where it would compute.
std::string list_devices(const World& world, const Settings& settings);

/// What dropcast sees in a model. It uses the first rows of the inputs if any are given.
std::string inspect_model(const Settings& settings, bool shows_graph);

}  // namespace dropcast
