#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "support/console.h"

namespace dropcast {

/// Rows done and time left: a bar on a terminal, and now and then a line in a log.
class Progress {
 public:
  /// `n_rows` may be `kOpenEnded`.
  Progress(Console console, int64_t n_rows, int64_t n_done);

  void update(int64_t n_done);
  /// Ends the bar's line, if it is open.
  void close();

 private:
  using Clock = std::chrono::steady_clock;

  std::string text_for(int64_t n_done, double elapsed_s) const;

  Console console_;
  int64_t n_rows_;
  int64_t n_done_before_;
  size_t bar_length_ = 0;
  Clock::time_point began_ = Clock::now();
  Clock::time_point shown_ = began_;
};

/// "0.42 s", "3 min 20 s", "2 h 05 min".
std::string duration_text(double seconds);

}  // namespace dropcast
