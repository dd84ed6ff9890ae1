#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

namespace dropcast {

/// Marks the work that the calling thread has queued on a GPU so far. On the CPU it is done
/// already.
class Fence {
 public:
  explicit Fence(c10::Device device) : event_(device.type()) {
    if (device.is_cuda())
      event_.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
  }

  /// Any thread may wait.
  void wait() const {
    if (event_.was_marked_for_recording()) event_.synchronize();
  }

 private:
  c10::Event event_;
};

}  // namespace dropcast
