#include <ATen/Context.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <nvtx3/nvToolsExt.h>

#include "gpu/gpu.h"
#include "gpu/launch.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// LibTorch's advice to flatten an RNN's weights would come on every call, and only the author of
/// a Python module can follow it.
class WarningFilter final : public c10::WarningHandler {
  void process(const c10::Warning& warning) override {
    if (warning.msg().find("flatten_parameters") == std::string::npos)
      WarningHandler::process(warning);
  }
};

}  // namespace

c10::Device Gpu::device() const { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

std::vector<Gpu> list_gpus() {
  int n_gpus = 0;
  const cudaError_t status = cudaGetDeviceCount(&n_gpus);
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (status == cudaErrorNoDevice || status == cudaErrorStubLibrary || driver == 0) return {};
  // A GPU that can't be used is an error: running on the CPU would waste the allocation.
  if (status != cudaSuccess) {
    fail("CUDA can't start: {}. Use --device cpu to run without it", cudaGetErrorString(status));
  }
  std::vector<Gpu> gpus;
  for (int index = 0; index < n_gpus; ++index) {
    cudaDeviceProp gpu{};
    C10_CUDA_CHECK(cudaGetDeviceProperties(&gpu, index));
    const auto* uuid = reinterpret_cast<const unsigned char*>(gpu.uuid.bytes);
    gpus.push_back(
        {index, fmt::format("{:04x}:{:02x}:{:02x}", gpu.pciDomainID, gpu.pciBusID, gpu.pciDeviceID),
         fmt::format("{:02x}", fmt::join(uuid, uuid + sizeof gpu.uuid.bytes, "")), gpu.name,
         static_cast<int64_t>(gpu.totalGlobalMem), gpu.major});
  }
  return gpus;
}

std::map<std::string, std::string> gpu_versions() {
  const auto text = [](int number) {
    return fmt::format("{}.{}", number / 1000, number % 1000 / 10);
  };
  int driver = 0;
  cudaDriverGetVersion(&driver);
  std::map<std::string, std::string> versions{{"cuda", text(CUDART_VERSION)}};
  if (driver > 0) versions["cuda_driver"] = text(driver);
  if (driver > 0 && at::Context::hasCuDNN())
    versions["cudnn"] = std::to_string(at::Context::versionCuDNN());
  return versions;
}

void use_gpu(c10::Device device) {
  // LibTorch skips this call for the device that is current already, and so binds no context.
  C10_CUDA_CHECK(cudaSetDevice(device.index()));
  c10::cuda::set_device(device.index());
  // A rank may have one core, which a thread that spins while it waits would take from the others.
  C10_CUDA_CHECK(cudaSetDeviceFlags(cudaDeviceScheduleYield));
  static WarningFilter filter;
  c10::WarningUtils::set_warning_handler(&filter);
}

void use_transfer_stream() {
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(/*isHighPriority=*/true));
}

void* current_stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

void check_launch(const char* name) {
  const cudaError_t status = cudaGetLastError();
  TORCH_CHECK(status == cudaSuccess, "the kernel ", name,
              " can't start: ", cudaGetErrorString(status));
}

void push_trace_range(const char* name) { nvtxRangePushA(name); }
void pop_trace_range() { nvtxRangePop(); }

}  // namespace dropcast
