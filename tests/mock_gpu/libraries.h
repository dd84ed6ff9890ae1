#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace dropcast::mock {

/// Calls the op on tensors of the host, but as cuDNN and cuBLAS would compute it.
void call_like_a_gpu(const c10::OperatorHandle& op, torch::jit::Stack& stack);

}  // namespace dropcast::mock
