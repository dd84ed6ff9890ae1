// A GPU for machines without one, as a LibTorch device whose memory and arithmetic are the host's.
// Like a real one, it refuses CPU tensors among its own, runs out of memory, replays recorded work
// on fixed addresses, and can't be waited for while it records. It has cuDNN's need for a
// contiguous recurrent state, and its TF32. It does its work at once, so it shows nothing about
// streams.
//
// MOCK_GPU_FREE_BYTES limits its memory. MOCK_GPU_FAULT may be "kernel", "capture", "nccl" or
// "mig"; "waits", which makes it an error to wait for it while computing; or "drift", with which no
// two calls of tanh agree.

#pragma once

#include <c10/core/Device.h>

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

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
  Recording* recording = nullptr;
};
ThreadState& this_thread();

bool has_fault(std::string_view name);
/// Throws if the calling thread must not wait for the GPU now.
void wait_for_gpu(std::string_view cause);
/// Does the call, and adds it to the recording if one is being made.
void queue(const std::function<void()>& call);

}  // namespace dropcast::mock
