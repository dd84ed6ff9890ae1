#include "support/worker.h"

#include <ATen/Parallel.h>
#include <c10/core/InferenceMode.h>
#include <omp.h>

#include <utility>

namespace dropcast {

Workers::Workers(int n_threads, std::function<void()> prepare) : prepare_(std::move(prepare)) {
  for (int i = 0; i < n_threads; ++i) threads_.emplace_back([this] { serve(); });
}

Workers::~Workers() {
  {
    const std::scoped_lock lock(mutex_);
    is_stopping_ = true;
  }
  has_news_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Workers::push(std::function<void()> job) {
  if (threads_.empty()) return job();
  {
    const std::scoped_lock lock(mutex_);
    jobs_.push_back(std::move(job));
  }
  has_news_.notify_one();
}

void Workers::prepare_thread() {
  thread_local bool is_prepared = false;
  if (prepare_ && !threads_.empty() && !std::exchange(is_prepared, true)) prepare_();
}

void Workers::serve() {
  at::get_num_threads();  // ATen sets up a thread on first use, which would undo the next line.
  omp_set_num_threads(1);
  const c10::InferenceMode inference;
  for (;;) {
    std::unique_lock lock(mutex_);
    has_news_.wait(lock, [this] { return is_stopping_ || !jobs_.empty(); });
    if (is_stopping_) return;
    const std::function<void()> job = std::move(jobs_.front());
    jobs_.pop_front();
    lock.unlock();
    job();
  }
}

}  // namespace dropcast
