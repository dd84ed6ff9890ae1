#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "dropcast/error.h"

namespace dropcast {

/// Rejects the user's input. The message gives the cause and, where there is one, the remedy.
template <typename... Args>
[[noreturn]] void refuse(fmt::format_string<Args...> message, Args&&... args) {
  throw InputError(fmt::format(message, std::forward<Args>(args)...));
}

/// A list for a message, with the middle of a long one left out.
inline std::string some_names(std::vector<std::string> names) {
  constexpr int kMostNames = 12;
  if (names.empty()) return "none";
  if (std::ssize(names) > kMostNames) {
    names.erase(names.begin() + kMostNames / 2, names.end() - kMostNames / 2);
    names.insert(names.begin() + kMostNames / 2, "...");
  }
  return fmt::to_string(fmt::join(names, ", "));
}

/// Reports a failure that is not the input's fault.
template <typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw std::runtime_error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace dropcast
