#include "random/draw_kernel.h"

#include <ATen/Dispatch.h>
#include <ATen/OpMathType.h>

#include "gpu/launch.h"
#include "random/counts.h"

namespace dropcast {
namespace {

template <typename T>
struct DropWork {
  Draw draw;
  Drop drop;
  const T* input;
  T* output;

  DROPCAST_HOST_DEVICE void operator()(Solo /*team*/, int64_t item) const {
    drop_item<at::opmath_type<T>>(draw, drop, item, input, output);
  }
};

struct UniformWork {
  Draw draw;
  float* output;

  DROPCAST_HOST_DEVICE void operator()(Solo /*team*/, int64_t item) const {
    uniform_item(draw, item, output);
  }
};

}  // namespace

void drop_on_gpu(const Draw& draw, const Drop& drop, c10::ScalarType dtype, const void* input,
                 void* output) {
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kHalf, at::kBFloat16, dtype, "dropout", [&] {
    launch<Solo>("dropout", draw.n_items(),
                 DropWork<scalar_t>{draw, drop, static_cast<const scalar_t*>(input),
                                    static_cast<scalar_t*>(output)});
  });
}

void uniform_on_gpu(const Draw& draw, float* output) {
  launch<Solo>("uniform", draw.n_items(), UniformWork{draw, output});
}

void counts_on_gpu(const CountWork& work, int64_t n_items) {
  launch<Solo>("counts", n_items, work);
}

}  // namespace dropcast
