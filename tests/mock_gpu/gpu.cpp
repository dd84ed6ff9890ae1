// What stands in for CUDA and NCCL.

#include "gpu/gpu.h"

#include <c10/util/ScopeExit.h>

#include <fstream>

#include "cluster/nccl.h"
#include "gpu/launch.h"
#include "mock.h"
#include "support/environment.h"
#include "support/errors.h"

namespace dropcast {
namespace mock {

ThreadState& this_thread() {
  thread_local ThreadState state;
  return state;
}

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("MOCK_GPU_FAULT");  // NOLINT(concurrency-mt-unsafe)
  return fault != nullptr && name == fault;
}

void wait_for_gpu(std::string_view cause) {
  TORCH_CHECK(!this_thread().forbids_waits && this_thread().recording == nullptr, cause,
              " waits for the GPU");
}

void queue(const std::function<void()>& call) {
  call();
  if (this_thread().recording != nullptr) this_thread().recording->calls.push_back(call);
}

void log_launch(std::string_view name, size_t n_bytes) {
  const char* path = std::getenv("MOCK_GPU_LOG");  // NOLINT(concurrency-mt-unsafe)
  if (path != nullptr && this_thread().is_computing)
    std::ofstream(path, std::ios::app) << name << ' ' << n_bytes << '\n';
}

class Nccl final : public Transport {
 public:
  explicit Nccl(const Group& group) : group_(group), mpi_(make_mpi_transport(group)) {}

  std::string name() const override { return "nccl"; }
  void broadcast(const at::Tensor& tensor) override {
    mpi_->broadcast(checked(tensor));
    if (has_fault("nccl") && group_.rank() == 1) tensor.zero_();
  }
  at::Tensor all_gather(const at::Tensor& tensor) override {
    return mpi_->all_gather(checked(tensor));
  }

 private:
  static at::Tensor checked(const at::Tensor& tensor) {
    TORCH_CHECK(this_thread().has_chosen_device && tensor.is_contiguous() &&
                    tensor.device() == c10::Device(kType, this_thread().device),
                "NCCL takes contiguous memory of the thread's GPU");
    return tensor;
  }

  const Group& group_;
  std::unique_ptr<Transport> mpi_;
};

}  // namespace mock

c10::Device Gpu::device() const { return {mock::kType, static_cast<c10::DeviceIndex>(index)}; }

std::vector<Gpu> list_gpus() {
  std::vector<Gpu> gpus;
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");  // NOLINT(concurrency-mt-unsafe)
  if (visible != nullptr && *visible == '\0') return gpus;
  const int64_t n_bytes = environment_number("MOCK_GPU_TOTAL_BYTES").value_or(1 << 30);
  gpus.reserve(mock::kGpus);
  for (int i = 0; i < mock::kGpus; ++i) {
    gpus.push_back({i, fmt::format("0000:0{}:00", mock::kGpus - i), std::to_string(i),
                    mock::has_fault("mig") ? "Mock MIG 1g" : "Mock", n_bytes,
                    mock::has_fault("old") ? 7 : 9});
  }
  return gpus;
}

std::map<std::string, std::string> gpu_versions() { return {{"cuda", "mock"}}; }

void use_gpu(c10::Device device) {
  mock::this_thread().device = device.index();
  mock::this_thread().has_chosen_device = true;
}

void use_transfer_stream() {}

void without_waiting(const std::function<void()>& work) {
  mock::this_thread().forbids_waits = true;
  const auto restore = c10::make_scope_exit([] { mock::this_thread().forbids_waits = false; });
  work();
}

std::function<void()> capture_graph(const std::function<void()>& work) {
  TORCH_CHECK(!mock::has_fault("capture"), "the capture has failed");
  const auto recording = std::make_shared<mock::Recording>();
  mock::this_thread().recording = recording.get();
  const auto restore = c10::make_scope_exit([] { mock::this_thread().recording = nullptr; });
  work();
  return [recording] {
    for (const auto& call : recording->calls) call();
  };
}

void launch_host_code(const HostLaunch& launch) {
  TORCH_CHECK(mock::this_thread().has_chosen_device,
              "a thread launches before it has chosen its GPU");
  mock::log_launch(launch.name, mock::bytes_addressed(launch.arguments));
  if (!mock::has_fault("kernel") && !mock::has_fault(launch.name))
    mock::queue([launch] { mock::run_threads(launch); });
}

void push_trace_range(const char* name) {
  mock::this_thread().is_computing = std::string_view(name) == "compute";
  mock::this_thread().forbids_waits = mock::has_fault("waits") && mock::this_thread().is_computing;
}

void pop_trace_range() {
  mock::this_thread().is_computing = false;
  mock::this_thread().forbids_waits = false;
}

std::string nccl_version() { return "mock"; }

std::unique_ptr<Transport> make_nccl_transport(const Group& group, double /*timeout_s*/) {
  return std::make_unique<mock::Nccl>(group);
}

}  // namespace dropcast
