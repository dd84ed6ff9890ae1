#pragma once

#include <mutex>

#include "plan/plan.h"

namespace dropcast {

/// Keeps the weights that a plan has drawn, for the tiles of other rows. Thread-safe.
class WeightBank {
 public:
  /// Those that don't fit are drawn again for each tile.
  static constexpr int64_t kMostBytes = 256 << 20;

  /// As `Plan::draw_weights`.
  std::vector<Tensors> get(const Plan& plan, const Tile& tile) {
    std::unique_lock lock(mutex_);
    const std::array<int64_t, 3> key{tile.first_sample, tile.n_samples, tile.is_plain ? 1 : 0};
    if (const auto found = kept_.find(key); found != kept_.end()) return found->second;
    lock.unlock();
    std::vector<Tensors> weights = plan.draw_weights(tile);
    lock.lock();
    const bool has_room = (n_samples_ + tile.n_samples) * plan.drawn_bytes <= kMostBytes;
    if (has_room && kept_.emplace(key, weights).second) n_samples_ += tile.n_samples;
    return weights;
  }

 private:
  std::mutex mutex_;
  std::map<std::array<int64_t, 3>, std::vector<Tensors>> kept_;
  int64_t n_samples_ = 0;
};

}  // namespace dropcast
