#pragma once

#include <cstdint>
#include <cstdlib>
#include <optional>

namespace dropcast {

// NOLINTBEGIN(concurrency-mt-unsafe): the environment is only changed before threads start.
inline std::optional<int64_t> environment_number(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr || *text == '\0') return std::nullopt;
  return std::strtoll(text, nullptr, 10);
}

/// Sets the variable unless the user has, and returns whether it did.
inline bool set_default_environment(const char* name, const char* value) {
  return std::getenv(name) == nullptr && ::setenv(name, value, /*overwrite=*/0) == 0;
}
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace dropcast
