#include "gpu/gpu.h"
#include "gpu/launch.h"
#include "support/errors.h"

namespace dropcast {
namespace {

[[noreturn]] void fail_without_cuda() { fail("this build has no CUDA"); }

}  // namespace

c10::Device Gpu::device() const { fail_without_cuda(); }
std::vector<Gpu> list_gpus() { return {}; }
std::map<std::string, std::string> gpu_versions() { return {}; }
void use_gpu(c10::Device /*device*/) { fail_without_cuda(); }
void use_transfer_stream() { fail_without_cuda(); }
void without_waiting(const std::function<void()>& /*work*/) { fail_without_cuda(); }
std::function<void()> capture_graph(const std::function<void()>& /*work*/) { fail_without_cuda(); }
void launch_host_code(const HostLaunch& /*launch*/) { fail_without_cuda(); }
void push_trace_range(const char* /*name*/) {}
void pop_trace_range() {}

}  // namespace dropcast
