#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <ctime>
#include <optional>

#include "gpu/gpu.h"

namespace dropcast {

enum class Phase : uint8_t { kReading, kBroadcast, kCompute, kWaiting, kGather, kWriting, kAudit };
constexpr std::array kPhaseNames = {"reading", "broadcast", "compute", "waiting",
                                    "gather",  "writing",   "audit"};

class Stopwatch {
 public:
  double seconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - began_).count();
  }

 private:
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

/// The processor time that the calling thread has taken.
inline double thread_seconds() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

/// A rank's time by phase. The phases run on different threads, so they overlap.
class PhaseTimes {
 public:
  /// Counts its own lifetime towards a phase.
  class Scope {
   public:
    Scope(PhaseTimes& times, Phase phase)
        : total_s_(times.seconds_.at(static_cast<size_t>(phase))) {
      // The audit competes with the computing threads, so its wall time is mostly theirs.
      if (phase == Phase::kAudit) thread_began_s_ = thread_seconds();
      push_trace_range(kPhaseNames.at(static_cast<size_t>(phase)));
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      total_s_ += thread_began_s_ ? thread_seconds() - *thread_began_s_ : watch_.seconds();
      pop_trace_range();
    }

   private:
    std::atomic<double>& total_s_;
    Stopwatch watch_;
    std::optional<double> thread_began_s_;
  };

  Scope measure(Phase phase) { return {*this, phase}; }
  void set(Phase phase, double seconds) { seconds_.at(static_cast<size_t>(phase)) = seconds; }
  double seconds(size_t phase) const { return seconds_.at(phase); }

 private:
  std::array<std::atomic<double>, kPhaseNames.size()> seconds_{};
};

}  // namespace dropcast
