// For the *_kernel.cpp files, which nvcc compiles in a build with CUDA.

#pragma once

#include <cstddef>
#include <cstdlib>
#include <functional>
#include <span>

#include "gpu/thread.h"

namespace dropcast {

/// What a kernel's `kBlock` says of its blocks.
struct BlockShape {
  int n_threads = 256;
  bool cooperates = false;  ///< Its threads exchange values, or wait for one another.
  int n_shared_bytes = 0;
  int least_resident = 1;  ///< Registers are rationed so that this many fit a multiprocessor.
};

struct HostLaunch {
  const char* name;
  int64_t n_blocks;
  BlockShape shape;
  std::span<const std::byte> arguments;
  std::function<void(const Thread&)> kernel;
};

/// Only the tests' mock GPU does this. A build without CUDA throws.
void launch_host_code(const HostLaunch& launch);

/// The calling thread's `cudaStream_t`.
void* current_stream();
/// Throws if the last launch has failed.
void check_launch(const char* name);

#ifdef __CUDACC__
template <typename Work>
__global__ void __launch_bounds__(Work::kBlock.n_threads, Work::kBlock.least_resident)
    run_blocks(const __grid_constant__ Work work) {
  extern __shared__ uint4 shared_memory[];
  work(Thread{blockIdx.x, threadIdx.x, static_cast<int>(threadIdx.x % Thread::kSize),
              shared_memory});
}
#endif

/// Queues `work(thread)` for each thread of `n_blocks` blocks, on the current stream.
template <typename Work>
void launch_blocks(const char* name, int64_t n_blocks, const Work& work) {
  if (n_blocks == 0) return;
#ifdef __CUDACC__
  constexpr BlockShape kShape = Work::kBlock;
  constexpr int kSharedBytesUnasked = 48 << 10;
  if (kShape.n_shared_bytes > kSharedBytesUnasked) {
    cudaFuncSetAttribute(run_blocks<Work>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                         kShape.n_shared_bytes);
  }
  run_blocks<<<static_cast<unsigned>(n_blocks), kShape.n_threads, kShape.n_shared_bytes,
               static_cast<cudaStream_t>(current_stream())>>>(work);
  check_launch(name);
#else
  launch_host_code({name, n_blocks, Work::kBlock, std::as_bytes(std::span(&work, 1)), work});
#endif
}

/// Teams that stride over items. The lanes of a warp share theirs, so all reach each exchange.
template <typename Team, typename Work>
struct Items {
  static constexpr BlockShape kBlock{256, Team::kSize != 1};
  static constexpr int64_t kTeams = kBlock.n_threads / Team::kSize;

  Work work;
  int64_t n_items;
  int64_t n_blocks;

  DROPCAST_DEVICE void operator()(const Thread& thread) const {
    for (int64_t item = thread.block * kTeams + thread.index / Team::kSize; item < n_items;
         item += n_blocks * kTeams) {
      if constexpr (Team::kSize == 1) {
        work(Solo{}, item);
      } else {
        work(thread, item);
      }
    }
  }
};

/// Queues `work(team, item)` for each item on the current stream. `Team` is `Solo` or `Warp`.
template <typename Team, typename Work>
void launch(const char* name, int64_t n_items, const Work& work) {
  constexpr int64_t kMostBlocks = 1 << 20;
  const int64_t n_wanted = (n_items + Items<Team, Work>::kTeams - 1) / Items<Team, Work>::kTeams;
  const int64_t n_blocks = n_wanted < kMostBlocks ? n_wanted : kMostBlocks;
  launch_blocks(name, n_blocks, Items<Team, Work>{work, n_items, n_blocks});
}

}  // namespace dropcast
