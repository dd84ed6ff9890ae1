#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "support/tensors.h"

namespace dropcast {

/// What a batch's tiles give a plan's tail, kept from one part of the rows to the next. Past a
/// fixed size they are computed again for each part, so that memory stays flat in the samples.
/// Thread-safe.
class TailInputs {
 public:
  at::Tensor get(const Shape& tile_key, const std::function<at::Tensor()>& compute) {
    constexpr size_t kMostBytes = 256 << 20;
    std::unique_lock lock(mutex_);
    if (const auto found = kept_.find(tile_key); found != kept_.end()) return found->second;
    lock.unlock();
    at::Tensor input = compute();
    lock.lock();
    if (n_bytes_ + input.nbytes() <= kMostBytes) {
      n_bytes_ += input.nbytes();
      kept_[tile_key] = input;
    }
    return input;
  }

 private:
  std::mutex mutex_;
  std::map<Shape, at::Tensor> kept_;
  size_t n_bytes_ = 0;
};

}  // namespace dropcast
