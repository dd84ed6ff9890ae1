#pragma once

#include <fmt/format.h>
#include <unistd.h>

#include <functional>
#include <string>

#include "support/environment.h"

namespace dropcast {

/// Where a job's messages and its progress go. Any thread may write.
struct Console {
  std::function<void(const std::string&)> write = [](const std::string& text) {
    fmt::print(stderr, "{}", text);
  };
  /// mpirun gives its ranks a pipe, so the launcher says when there is a terminal behind it.
  bool is_terminal = ::isatty(STDERR_FILENO) != 0 || environment_number("DROPCAST_TERMINAL") == 1;
  bool is_quiet = false;

  /// One line, even if it `is_quiet`.
  void warn(const std::string& text) const { write(fmt::format("dropcast: {}\n", text)); }
  void say(const std::string& text) const {
    if (!is_quiet) warn(text);
  }
};

}  // namespace dropcast
