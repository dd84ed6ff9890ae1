#include "results/progress.h"

#include <fmt/format.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "support/environment.h"

namespace dropcast {

// mpirun gives its ranks a pipe, so launch/mpirun.sh says when there is a terminal behind it.
Progress::Progress(int64_t n_rows, int64_t n_done, bool is_quiet)
    : n_rows_(n_rows),
      n_done_before_(n_done),
      is_quiet_(is_quiet),
      is_terminal_(::isatty(STDERR_FILENO) != 0 || environment_number("DROPCAST_TERMINAL") == 1) {}

void Progress::update(int64_t n_done) {
  using Seconds = std::chrono::duration<double>;
  constexpr int64_t kWidth = 24;
  const auto now = Clock::now();
  const double elapsed_s = Seconds(now - began_).count();
  const bool is_last = n_done == n_rows_;
  const double pause_s = is_terminal_ ? 0.1 : std::clamp(elapsed_s / 5, 2.0, 60.0);
  if (is_quiet_ || (!is_last && Seconds(now - shown_).count() < pause_s)) return;
  shown_ = now;
  const double rate = static_cast<double>(n_done - n_done_before_) / elapsed_s;
  const std::string text = fmt::format("{}/{} rows ({}%), {:.{}f} rows/s, {} left", n_done, n_rows_,
                                       100 * n_done / n_rows_, rate, rate < 10 ? 2 : 0,
                                       duration_text(static_cast<double>(n_rows_ - n_done) / rate));
  if (is_terminal_) {
    fmt::print(stderr, "\r\033[K[{:{}}] {}{}", std::string(kWidth * n_done / n_rows_, '#'), kWidth,
               text, is_last ? "\n" : "");
  } else {
    fmt::print(stderr, "dropcast: {}\n", text);
  }
}

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{:.2g} s", seconds < 1e-3 ? 0 : seconds);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace dropcast
