#pragma once

#include <torch/csrc/jit/api/module.h>

#include "model/model.h"

namespace dropcast {

/// Evaluates `forward` once on `arguments`, and records its ATen calls as a graph for that batch
/// size. Control flow that depends on the data is refused. With `wants_dropout`, the modules whose
/// own code draws are in training mode; no others ever are.
Model trace_script(const torch::jit::Module& module, const Stack& arguments, at::Device device,
                   bool wants_dropout);

/// Whether the module's own methods, leaving out its submodules, call a random operation.
bool draws_itself(const c10::ClassType& module_type);

}  // namespace dropcast
