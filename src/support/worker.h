#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace dropcast {

/// Background threads that take jobs in order. ATen ops use no further threads in them.
/// With no threads, a job runs when it is submitted.
class Workers {
 public:
  /// Each thread calls `prepare` before its first job.
  explicit Workers(int n_threads, std::function<void()> prepare = {});
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  /// Finishes the running jobs and drops the others.
  ~Workers();

  template <typename Job>
  auto submit(Job job) {
    using Result = std::invoke_result_t<Job>;
    // The job is moved out as it runs, so that its captures don't live as long as the future.
    auto task =
        std::make_shared<std::packaged_task<Result()>>([this, job = std::move(job)]() mutable {
          Job running = std::move(job);
          prepare_thread();
          return running();
        });
    std::future<Result> result = task->get_future();
    push([task] { (*task)(); });
    return result;
  }

 private:
  void push(std::function<void()> job);
  void prepare_thread();
  void serve();

  std::function<void()> prepare_;
  std::mutex mutex_;
  std::condition_variable has_news_;
  std::deque<std::function<void()>> jobs_;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

}  // namespace dropcast
