#pragma once

#include <gtest/gtest.h>

#include <random>

#include "gpu/gpu.h"
#include "model/op.h"

namespace dropcast {

/// Seeded sizes and tiles for property tests.
class Chance {
 public:
  explicit Chance(uint32_t seed) : numbers_(seed) { at::manual_seed(seed); }

  /// From 1 to `most`.
  int64_t size(int64_t most) { return 1 + static_cast<int64_t>(numbers_() % most); }
  bool flag() { return size(2) == 1; }
  template <typename T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[size(std::ssize(choices)) - 1];
  }
  Tile tile(int64_t most_samples) {
    const int64_t n_rows = size(3);
    return {at::kCPU,  n_rows,     size(most_samples),
            size(100), numbers_(), at::arange(n_rows) * 1'000'000'007};
  }

 private:
  std::mt19937 numbers_;
};

/// The same tile on a device. On a GPU it has its first sample in a counter, if it `is_replayed`.
inline Tile moved(Tile tile, at::Device device, bool is_replayed) {
  tile.device = device;
  tile.row_ids = tile.row_ids.to(device);
  if (is_replayed && !device.is_cpu())
    tile.counter = at::full({1}, std::exchange(tile.first_sample, 3), at::kLong).to(device);
  return tile;
}

/// Runs on the first GPU, which without CUDA is the mock.
class OnGpu : public testing::Test {
 protected:
  void SetUp() override {
    if (list_gpus().empty()) GTEST_SKIP() << "there is no GPU";
    gpu = list_gpus()[0].device();
    use_gpu(gpu);
  }

  at::Device gpu = at::kCPU;
};

}  // namespace dropcast
