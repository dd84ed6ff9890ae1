// All that dropcast asks of CUDA itself. A build without it sees no GPU.

#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace dropcast {

struct Gpu {
  /// The first generation with tensor cores for bf16 and TF32.
  static constexpr int kAmpere = 8;

  int index = 0;  ///< CUDA's number for it in this process.
  std::string bus_id;
  std::string uuid;
  std::string name;
  int64_t total_bytes = 0;
  int generation = 0;  ///< The major number of its compute capability.

  c10::Device device() const;
};

/// The visible GPUs. It creates no context on any of them.
std::vector<Gpu> list_gpus();

/// Of CUDA, its driver and cuDNN. Empty in a build without CUDA.
std::map<std::string, std::string> gpu_versions();

/// Makes `device` the calling thread's GPU. Its stream stays as it is.
void use_gpu(c10::Device device);

/// Gives the calling thread a stream of its own, whose work goes before that of others.
void use_transfer_stream();

/// Calls `work`, in which waiting for the GPU then throws. No other thread may use the GPU
/// meanwhile.
void without_waiting(const std::function<void()>& work);

/// Records what `work` asks of the GPU, which it must not wait for, as a CUDA graph. The result
/// queues that again, on the same memory and with the same arguments. `work` may be called twice.
std::function<void()> capture_graph(const std::function<void()>& work);

/// Names a stretch of the calling thread's time for Nsight.
void push_trace_range(const char* name);
void pop_trace_range();

}  // namespace dropcast
