#include "job/precision.h"

#include "support/errors.h"

namespace dropcast {
namespace {

bool cpu_has(const std::string& precision) {
#if defined(__x86_64__)
  if (precision == "bf16") return __builtin_cpu_supports("avx512bf16");
  if (precision == "fp16") return __builtin_cpu_supports("avx512fp16");
#endif
  return precision == "fp32";
}

}  // namespace

void use_precision(const std::string& precision, const std::optional<Gpu>& gpu) {
  constexpr int kAmpere = 8;
  if (gpu ? gpu->generation < kAmpere && (precision == "tf32" || precision == "bf16")
          : !cpu_has(precision)) {
    refuse("--precision {} needs hardware for it, which this {} lacks", precision,
           gpu ? gpu->name : "CPU");
  }
  // Left alone, cuDNN rounds float32 to TF32, and may pick kernels whose sums vary between runs.
  // A plan's convolutions ask for TF32 themselves.
  at::globalContext().setAllowTF32CuDNN(false);
  at::globalContext().setAllowTF32CuBLAS(precision == "tf32");
  at::globalContext().setDeterministicCuDNN(true);
}

at::ScalarType product_dtype(const std::string& precision) {
  if (precision == "bf16") return at::kBFloat16;
  return precision == "fp16" ? at::kHalf : at::kFloat;
}

}  // namespace dropcast
