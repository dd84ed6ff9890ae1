#pragma once

#include <caffe2/serialize/inline_container.h>

#include "model/model.h"

namespace dropcast {

/// Reads a `torch.export` archive whole.
std::unique_ptr<ModelFile> open_export(caffe2::serialize::PyTorchStreamReader& archive,
                                       at::Device device);

}  // namespace dropcast
