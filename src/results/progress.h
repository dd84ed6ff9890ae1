#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace dropcast {

/// Rows done and time left, on stderr: a bar on a terminal, and now and then a line in a log.
class Progress {
 public:
  Progress(int64_t n_rows, int64_t n_done, bool is_quiet);

  void update(int64_t n_done);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t n_rows_;
  int64_t n_done_before_;
  bool is_quiet_;
  bool is_terminal_;
  Clock::time_point began_ = Clock::now();
  Clock::time_point shown_ = began_;
};

/// "0.42 s", "3 min 20 s", "2 h 05 min".
std::string duration_text(double seconds);

}  // namespace dropcast
