#pragma once

#include "model/model.h"

namespace dropcast {

/// Reads a scripted or traced TorchScript module.
std::unique_ptr<ModelFile> open_script(std::istream& content, at::Device device);

}  // namespace dropcast
