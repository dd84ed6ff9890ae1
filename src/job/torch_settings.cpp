#include "job/torch_settings.h"

#include <ATen/Context.h>
#include <ATen/Parallel.h>

namespace dropcast {
namespace {

/// The older flags can't be read once the newer ones disagree with them.
template <typename Value>
Value read_or(Value usual, const std::function<Value()>& read) {
  try {
    return read();
  } catch (const c10::Error&) {
    return usual;
  }
}

}  // namespace

void set_torch_flags(const std::string& precision) {
  // Left alone, cuDNN rounds float32 to TF32, and may pick kernels whose sums vary between runs.
  // A plan's convolutions ask for TF32 themselves.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(precision == "tf32");
  at::globalContext().setDeterministicCuDNN(true);
  // cuBLAS would add the parts of a long sum in 16 bits.
  at::globalContext().setAllowFP16ReductionCuBLAS(false);
  at::globalContext().setAllowBF16ReductionCuBLAS(false);
}

KeptTorchSettings::KeptTorchSettings(const Settings& settings) {
  using enum at::CuBLASReductionOption;
  at::Context& context = at::globalContext();
  restorers_.emplace_back([&context, n_threads = at::get_num_threads(),
                           cudnn = read_or<bool>(true, [&] { return context.allowTF32CuDNN(); }),
                           products = read_or<at::Float32MatmulPrecision>(
                               {}, [&] { return context.float32MatmulPrecision(); }),
                           is_deterministic = context.deterministicCuDNN(),
                           half = context.allowFP16ReductionCuBLAS(),
                           bfloat = context.allowBF16ReductionCuBLAS()] {
    at::set_num_threads(n_threads);
    context.setAllowTF32CuDNN(cudnn);
    context.setFloat32MatmulPrecision(
        std::array{"highest", "high", "medium"}.at(static_cast<size_t>(products)));
    context.setDeterministicCuDNN(is_deterministic);
    context.setAllowFP16ReductionCuBLAS(half == AllowReducedPrecisionWithSplitK,
                                        half != DisallowReducedPrecisionDisallowSplitK);
    context.setAllowBF16ReductionCuBLAS(bfloat == AllowReducedPrecisionWithSplitK,
                                        bfloat != DisallowReducedPrecisionDisallowSplitK);
  });
  for (const auto backend : {at::Float32Backend::CUDA, at::Float32Backend::MKLDNN}) {
    for (const auto op : {at::Float32Op::CONV, at::Float32Op::RNN, at::Float32Op::MATMUL}) {
      restorers_.emplace_back([=, &context, precision = context.float32Precision(backend, op)] {
        if (context.float32Precision(backend, op) != precision)
          context.setFloat32Precision(backend, op, precision);
      });
    }
  }
  if (settings.device != "cpu" && at::hasCUDA()) device_.reset_device(c10::Device(c10::kCUDA));
}

KeptTorchSettings::~KeptTorchSettings() {
  for (const std::function<void()>& restore : restorers_) restore();
}

}  // namespace dropcast
