#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "cluster/failure.h"
#include "cluster/group.h"

namespace dropcast {

/// A thread on each rank that ends the whole job when any rank fails or falls silent.
///
/// Ranks tell rank 0 that they are alive, and rank 0 tells rank 1. The threads do so whatever the
/// ranks compute, so a slow rank is no failure. Construction and destruction are collective.
class Watchdog {
 public:
  /// `names` has "rank 3 on node7" for each rank.
  Watchdog(const Group& world, std::vector<std::string> names, double timeout_s);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Has rank 0 print the first failure that reaches it and end every process with its code.
  [[noreturn]] void end_job(const Failure& failure);

 private:
  using Clock = std::chrono::steady_clock;
  enum Tag : uint8_t { kAlive, kFailed, kExit, kDone };

  void watch();
  void post(int to, Tag tag, const std::string& text = {}) const;
  void read_messages();
  void check_silence(Clock::duration own_pause);
  [[noreturn]] void announce(const Failure& failure);
  int partner() const { return group_.rank() == 0 ? 1 : 0; }

  Group group_;
  std::vector<std::string> names_;
  std::chrono::duration<double> timeout_;
  std::vector<std::optional<Clock::time_point>> last_heard_;  ///< For the ranks that we watch.
  std::mutex announcing_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace dropcast
