// Each ATen operation runs on the CPU, on tensors that share the device's memory.

#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>

#include "libraries.h"
#include "mock.h"

namespace dropcast::mock {
namespace {

using Stack = torch::jit::Stack;

at::Tensor on_storage(c10::Storage storage, const at::Tensor& like) {
  const auto key =
      storage.device_type() == kType ? c10::DispatchKey::PrivateUse1 : c10::DispatchKey::CPU;
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(key), like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  return tensor;
}

/// Like the address in a kernel's arguments, it does not keep the memory alive.
at::Tensor host_view(const at::Tensor& tensor) {
  if (tensor.is_cpu()) return tensor;
  const c10::Storage& storage = tensor.storage();
  return on_storage({c10::Storage::use_byte_size_t(), storage.nbytes(),
                     c10::DataPtr(storage.mutable_data(), c10::kCPU), c10::GetCPUAllocator(), true},
                    tensor);
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor()) return value.toTensor().defined() ? change(value.toTensor()) : value;
  if (!value.isList()) return value;
  c10::impl::GenericList list(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) list.push_back(map_tensors(item, change));
  return list;
}

size_t distinct_bytes(const at::Tensor& tensor) {
  size_t n_bytes = tensor.element_size();
  for (int64_t axis = 0; axis < tensor.dim(); ++axis)
    n_bytes *= tensor.stride(axis) == 0 ? 1 : tensor.size(axis);
  return n_bytes;
}

class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& stack) : op_(op) {
    const size_t n_arguments = op.schema().arguments().size();
    for (const c10::IValue& argument : torch::jit::last(stack, n_arguments)) {
      if (argument.isDevice()) check_device(argument.toDevice());
      arguments_.push_back(argument.isDevice()
                               ? c10::Device(c10::kCPU)
                               : map_tensors(argument, std::bind_front(&Call::to_host, this)));
    }
    torch::jit::drop(stack, n_arguments);
    if (op.hasTag(at::Tag::data_dependent_output) ||
        (op.hasTag(at::Tag::dynamic_output_shape) && op.schema().name() != "aten::index")) {
      wait_for_gpu(op.schema().name());
    }
    Stack results = arguments_;
    call_like_a_gpu(op, results);
    log(results);
    for (const auto& [there, here] : views_) follow_resizing(there, here);
    for (const c10::IValue& result : results)
      stack.push_back(map_tensors(result, std::bind_front(&Call::to_device, this)));
    if (this_thread().recording == nullptr || op.schema().name().starts_with("aten::empty")) return;
    this_thread().recording->calls.emplace_back(
        [op, arguments = arguments_, targets = targets_] { repeat(op, arguments, targets); });
  }

 private:
  static void repeat(const c10::OperatorHandle& op, Stack stack,
                     const std::vector<at::Tensor>& targets) {
    call_like_a_gpu(op, stack);
    auto target = targets.begin();
    for (const c10::IValue& result : stack) {
      map_tensors(result, [&](const at::Tensor& tensor) {
        if (const at::Tensor& to = *target++; to.defined()) to.copy_(tensor);
        return tensor;
      });
    }
  }

  /// Views and allocations launch nothing.
  void log(const Stack& results) const {
    const c10::FunctionSchema& schema = op_.schema();
    const c10::AliasInfo* alias =
        schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    if ((alias != nullptr && !alias->isWrite()) || schema.name().starts_with("aten::empty") ||
        schema.name() == "aten::resize_")
      return;
    size_t n_bytes = 0;
    const auto count = [&](const at::Tensor& tensor) {
      n_bytes += distinct_bytes(tensor);
      return tensor;
    };
    for (size_t i = 0; i < arguments_.size(); ++i) {
      if (!schema.arguments()[i].is_out()) map_tensors(arguments_[i], count);
    }
    for (const c10::IValue& result : results) map_tensors(result, count);
    log_launch(schema.name(), n_bytes);
  }

  void check_device(c10::Device device) const {
    TORCH_CHECK(device == c10::Device(kType, this_thread().device), op_.schema().name(),
                " on this thread's GPU gets a tensor on ", device);
  }

  at::Tensor to_host(const at::Tensor& tensor) {
    if (tensor.is_cpu() && tensor.dim() == 0) return tensor;
    check_device(tensor.device());
    for (const auto& [there, here] : views_) {
      if (there.is_same(tensor)) return here;
    }
    return views_.emplace_back(tensor, host_view(tensor)).second;
  }

  static void follow_resizing(const at::Tensor& there, const at::Tensor& here) {
    const c10::Storage& storage = there.storage();
    if (const size_t n_bytes = here.storage().nbytes(); n_bytes > storage.nbytes()) {
      storage.set_data_ptr_noswap(c10::GetAllocator(kType)->allocate(n_bytes));
      storage.set_nbytes(n_bytes);
      std::memcpy(storage.mutable_data(), here.storage().data(), n_bytes);
      here.storage().set_data_ptr_noswap(c10::DataPtr(storage.mutable_data(), c10::kCPU));
    }
    if (there.sizes() == here.sizes() && there.strides() == here.strides()) return;
    there.unsafeGetTensorImpl()->set_sizes_and_strides(here.sizes(), here.strides(),
                                                       here.storage_offset());
  }

  at::Tensor to_device(const at::Tensor& result) {
    targets_.emplace_back();
    for (const auto& [there, here] : views_) {
      if (here.is_same(result)) return there;
      if (here.is_alias_of(result)) return on_storage(there.storage(), result);
    }
    const size_t n_bytes = result.storage().nbytes();
    const c10::Storage storage(c10::Storage::use_byte_size_t(), n_bytes, c10::GetAllocator(kType),
                               true);
    at::Tensor tensor = on_storage(storage, result);
    if (n_bytes > 0 && !op_.schema().name().starts_with("aten::empty"))
      std::memcpy(storage.mutable_data(), result.storage().data(), n_bytes);
    targets_.back() = host_view(tensor);
    return tensor;
  }

  const c10::OperatorHandle& op_;
  Stack arguments_;
  std::vector<std::pair<at::Tensor, at::Tensor>> views_;  ///< On the device, and on the host.
  std::vector<at::Tensor> targets_;  ///< For each result, its memory, unless that is an argument's.
};

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, *stack);
  if (op.schema().name().starts_with("aten::tanh") && has_fault("drift")) {
    static std::atomic<int> n_calls = 0;
    host_view(stack->back().toTensor()).add_(0.01 * ++n_calls);
  }
}

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  if (to.is_cpu() || (from.is_cpu() && !(non_blocking && from.is_pinned()))) wait_for_gpu("a copy");
  log_launch("aten::copy_", distinct_bytes(to) + distinct_bytes(from));
  queue([target = host_view(to), source = host_view(from)] { target.copy_(source); });
  return to;
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", copy);
  // LibTorch would otherwise look for the device's own kernels for these.
  for (const char* name :
       {"convolution", "_convolution", "native_group_norm", "lstm.input", "gru.input",
        "rnn_tanh.input", "rnn_relu.input", "lstm_cell", "gru_cell"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  }
}

}  // namespace
}  // namespace dropcast::mock
