#pragma once

// All that the cluster code needs of CUDA and NCCL. A build without them sees no GPU.

#include <memory>
#include <string>
#include <vector>

#include "cluster/transport.h"

namespace dropcast {

struct Gpu {
  int index = 0;  ///< CUDA's number for it in this process.
  std::string bus_id;
  std::string uuid;
  std::string name;
  int64_t total_bytes = 0;
  int generation = 0;  ///< The major number of its compute capability.
};

/// The visible GPUs. It creates no context on any of them.
std::vector<Gpu> list_gpus();

/// "12.9", or empty in a build without CUDA.
std::string cuda_version();
std::string nccl_version();

/// Makes `index` the calling thread's GPU, with a stream of the thread's own.
void use_gpu(int index);

/// Collective.
std::unique_ptr<Transport> make_nccl_transport(const Group& group, double timeout_s);

/// Names a stretch of the calling thread's time for Nsight.
void push_trace_range(const char* name);
void pop_trace_range();

}  // namespace dropcast
