#pragma once

#include "cluster/cluster.h"
#include "gpu/fence.h"
#include "job/timer.h"
#include "support/worker.h"

namespace dropcast {

/// A thread that makes collective calls in the order given, on a stream of its own. An error in it
/// ends the job there: its next call would not match the other ranks'.
class Lane {
 public:
  Lane(const Cluster& cluster, PhaseTimes& times)
      : cluster_(cluster),
        times_(times),
        thread_(1, [&cluster] { cluster.use_device_for_transfers(); }) {}

  template <typename Job>
  std::future<std::invoke_result_t<Job>> submit(Job job) {
    return thread_.submit([this, job = std::move(job)]() mutable {
      try {
        return job();
      } catch (const std::exception&) {
        cluster_.world().end_job();
      }
    });
  }

  /// Runs `job` after the device has done what the calling thread has asked of it so far. The job's
  /// tensors live until the lane's own work on the device is done too.
  template <typename Job>
  std::future<std::invoke_result_t<Job>> hand_over(Job job) {
    return submit([this, fence = Fence(cluster_.device()), job = std::move(job)]() mutable {
      fence.wait();
      if constexpr (std::is_void_v<std::invoke_result_t<Job>>) {
        job();
        Fence(cluster_.device()).wait();
      } else {
        auto result = job();
        Fence(cluster_.device()).wait();
        return result;
      }
    });
  }

  template <typename Result>
  Result wait(std::future<Result>& future) {
    const auto timed = times_.measure(Phase::kWaiting);
    return future.get();
  }

 private:
  const Cluster& cluster_;
  PhaseTimes& times_;
  Workers thread_;
};

}  // namespace dropcast
