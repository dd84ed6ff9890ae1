#pragma once

#include "cluster/world.h"
#include "results/folder.h"
#include "support/errors.h"

namespace dropcast {

/// The first entry in which two JSON objects differ, as "samples (30, not 20)".
inline std::string first_difference(const Json& expected, const Json& actual) {
  for (const auto& [key, value] : expected.items()) {
    const Json other = actual.value(key, Json());
    if (value != other) return fmt::format("{} ({}, not {})", key, other.dump(), value.dump());
  }
  return {};
}

/// Collective. Rank 0's.
inline Json broadcast_json(const World& world, const Json& json) {
  return Json::parse(world.all().broadcast(json_text(json)));
}

/// Collective. Every rank's.
inline std::vector<Json> gather_json(const World& world, const Json& json) {
  return collect(world.all().all_gather(json_text(json)),
                 [](const std::string& text) { return Json::parse(text); });
}

}  // namespace dropcast
