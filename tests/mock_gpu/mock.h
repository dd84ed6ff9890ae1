// A GPU for machines without one, as a LibTorch device whose memory and arithmetic are the host's.
// Like a real one, it refuses CPU tensors among its own, runs out of memory, replays recorded work
// on fixed addresses, and can't be waited for while it records. It has cuDNN's need for a
// contiguous recurrent state, its TF32, and its fused ReLU that turns a NaN into 0. It does its
// work at once, so it shows nothing about streams.
//
// MOCK_GPU_TOTAL_BYTES is the memory that it claims, and MOCK_GPU_FREE_BYTES what it has.
// MOCK_GPU_FAULT may be "capture", "nccl", "mig" or "old"; "kernel", with which no kernel does
// anything, or the name of one, or of an ATen op for cuDNN or cuBLAS, that does nothing; "waits",
// which makes it an error to wait for it while computing; or "drift", with which no two calls of
// tanh agree. MOCK_GPU_LOG names a file that gets a line for each launch while computing: its name,
// and the bytes of its operands and results.

#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "gpu/launch.h"

namespace dropcast::mock {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;
constexpr int kGpus = 4;

struct Recording {
  std::vector<std::function<void()>> calls;
  std::vector<std::shared_ptr<void>> memory;
};

struct ThreadState {
  c10::DeviceIndex device = 0;
  bool has_chosen_device = false;
  bool forbids_waits = false;
  bool is_computing = false;
  Recording* recording = nullptr;
};
ThreadState& this_thread();

bool has_fault(std::string_view name);
/// Throws if the calling thread must not wait for the GPU now.
void wait_for_gpu(std::string_view cause);
/// Does the call, and adds it to the recording if one is being made.
void queue(const std::function<void()>& call);

/// Runs each thread of a kernel. Those that cooperate are fibers, which take turns.
void run_threads(const HostLaunch& launch);

void log_launch(std::string_view name, size_t n_bytes);
/// The sizes of the device's allocations that these bytes hold addresses of. One counts once, or
/// as often as the same address occurs, as that of a kernel that works in place does.
size_t bytes_addressed(std::span<const std::byte> arguments);

}  // namespace dropcast::mock
