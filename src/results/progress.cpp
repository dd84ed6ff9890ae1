#include "results/progress.h"

#include <algorithm>
#include <cmath>

#include "data/source.h"

namespace dropcast {

Progress::Progress(Console console, int64_t n_rows, int64_t n_done)
    : console_(std::move(console)), n_rows_(n_rows), n_done_before_(n_done) {}

std::string Progress::text_for(int64_t n_done, double elapsed_s) const {
  constexpr int64_t kWidth = 24;
  const double rate = static_cast<double>(n_done - n_done_before_) / elapsed_s;
  const std::string speed = fmt::format("{:.{}f} rows/s", rate, rate < 10 ? 2 : 0);
  if (n_rows_ == kOpenEnded) return fmt::format("{} rows, {}", n_done, speed);
  const std::string bar =
      fmt::format("[{:{}}] ", std::string(kWidth * n_done / n_rows_, '#'), kWidth);
  return fmt::format("{}{}/{} rows ({}%), {}, {} left", console_.is_terminal ? bar : "", n_done,
                     n_rows_, 100 * n_done / n_rows_, speed,
                     duration_text(static_cast<double>(n_rows_ - n_done) / rate));
}

void Progress::update(int64_t n_done) {
  using Seconds = std::chrono::duration<double>;
  const auto now = Clock::now();
  const double elapsed_s = Seconds(now - began_).count();
  const double pause_s = console_.is_terminal ? 0.1 : std::clamp(elapsed_s / 5, 2.0, 60.0);
  if (console_.is_quiet || (n_done != n_rows_ && Seconds(now - shown_).count() < pause_s)) return;
  shown_ = now;
  const std::string text = text_for(n_done, elapsed_s);
  if (!console_.is_terminal) return console_.say(text);
  // Spaces wipe the last bar, since a notebook knows no other way.
  bar_length_ = std::max(bar_length_, text.size());
  console_.write(fmt::format("\r{:{}}", text, bar_length_));
}

void Progress::close() {
  if (std::exchange(bar_length_, 0) > 0) console_.write("\n");
}

std::string duration_text(double seconds) {
  const auto whole = std::llround(seconds);
  if (whole < 60) return fmt::format("{:.2g} s", seconds < 1e-3 ? 0 : seconds);
  if (whole < 3600) return fmt::format("{} min {:02} s", whole / 60, whole % 60);
  return fmt::format("{} h {:02} min", whole / 3600, whole / 60 % 60);
}

}  // namespace dropcast
