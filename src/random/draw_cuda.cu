#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>

#include "random/draw_cuda.h"

namespace dropcast {
namespace {

constexpr int kThreads = 256;

template <typename Work>
__global__ void for_each_item(int64_t n_items, Work work) {
  const int64_t stride = static_cast<int64_t>(gridDim.x) * blockDim.x;
  for (int64_t item = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x; item < n_items;
       item += stride) {
    work(item);
  }
}

template <typename Work>
void launch(int64_t n_items, Work work) {
  const auto n_blocks = static_cast<unsigned>(std::min<int64_t>(n_items / kThreads + 1, 1 << 20));
  for_each_item<<<n_blocks, kThreads, 0, c10::cuda::getCurrentCUDAStream()>>>(n_items, work);
  C10_CUDA_KERNEL_LAUNCH_CHECK();
}

template <typename T>
struct DropWork {
  Draw draw;
  Drop drop;
  const T* input;
  T* output;
  __device__ void operator()(int64_t item) const {
    drop_item<at::opmath_type<T>>(draw, drop, item, input, output);
  }
};

struct UniformWork {
  Draw draw;
  float* output;
  __device__ void operator()(int64_t item) const { uniform_item(draw, item, output); }
};

}  // namespace

void drop_cuda(const Draw& draw, const Drop& drop, c10::ScalarType dtype, const void* input,
               void* output) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "dropout", [&] {
    launch(draw.n_items(), DropWork<scalar_t>{draw, drop, static_cast<const scalar_t*>(input),
                                              static_cast<scalar_t*>(output)});
  });
}

void uniform_cuda(const Draw& draw, float* output) {
  launch(draw.n_items(), UniformWork{draw, output});
}

}  // namespace dropcast
