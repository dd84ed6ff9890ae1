#pragma once

#include <torch/csrc/jit/api/module.h>

#include "model/model.h"

namespace dropcast {

/// Evaluates `forward` once on `arguments`, and records its ATen calls as a graph for those shapes.
/// Control flow that depends on the data is refused. In training mode are the modules whose own
/// code draws, and those above them if that brings more draws to the first output.
Model trace_with_dropout(const torch::jit::Module& module, const Stack& arguments,
                         at::Device device);

/// The same for `eval()`.
Graph trace_evaluation(const torch::jit::Module& module, const Stack& arguments, at::Device device);

/// Whether the module's own methods, leaving out its submodules, call a random operation.
bool draws_itself(const c10::ClassType& module_type);

}  // namespace dropcast
