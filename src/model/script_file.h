#pragma once

#include "model/model.h"

namespace dropcast {

/// Reads a scripted or traced TorchScript module.
std::unique_ptr<ModelFile> open_script(const std::filesystem::path& path, at::Device device);

}  // namespace dropcast
