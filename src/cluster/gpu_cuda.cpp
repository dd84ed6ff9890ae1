#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAStream.h>
#include <nvtx3/nvToolsExt.h>

#include "cluster/gpu.h"
#include "support/errors.h"

namespace dropcast {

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

std::string cuda_version() {
  return fmt::format("{}.{}", CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
}

void use_gpu(int index) {
  const auto device = static_cast<c10::DeviceIndex>(index);
  C10_CUDA_CHECK(cudaSetDevice(index));
  c10::cuda::set_device(device);
  c10::cuda::setCurrentCUDAStream(c10::cuda::getStreamFromPool(false, device));
}

void push_trace_range(const char* name) { nvtxRangePushA(name); }
void pop_trace_range() { nvtxRangePop(); }

}  // namespace dropcast
