#include "cluster/gpu.h"
#include "support/errors.h"

namespace dropcast {

std::vector<Gpu> list_gpus() { return {}; }
std::string cuda_version() { return {}; }
std::string nccl_version() { return {}; }
void use_gpu(int /*index*/) { fail("this build has no CUDA"); }
void push_trace_range(const char* /*name*/) {}
void pop_trace_range() {}

std::unique_ptr<Transport> make_nccl_transport(const Group& /*group*/, double /*timeout_s*/) {
  fail("this build has no NCCL");
}

}  // namespace dropcast
