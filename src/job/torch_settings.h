#pragma once

#include <c10/core/DeviceGuard.h>

#include <functional>
#include <vector>

#include "dropcast/settings.h"

namespace dropcast {

/// Sets LibTorch's global flags as a job with that `--precision` needs them.
void set_torch_flags(const std::string& precision);

/// When it ends, those flags, LibTorch's threads and the current GPU are as they were.
class KeptTorchSettings {
 public:
  explicit KeptTorchSettings(const Settings& settings);
  KeptTorchSettings(const KeptTorchSettings&) = delete;
  KeptTorchSettings& operator=(const KeptTorchSettings&) = delete;
  ~KeptTorchSettings();

 private:
  std::vector<std::function<void()>> restorers_;
  c10::OptionalDeviceGuard device_;
};

}  // namespace dropcast
