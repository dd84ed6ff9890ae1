#include "kernels/strips.h"

namespace dropcast {

at::Tensor prepare_strips(const at::Tensor& weight) {
  const int64_t width = std::min<int64_t>(round_up(weight.size(0), 16), 64);
  return pad_last_axis(weight.t(), width).unflatten(1, {-1, width}).transpose(0, 1).contiguous();
}

void multiply_strips(Gemm gemm, const at::Tensor& strips) {
  const int64_t width = strips.size(2);
  gemm.n_terms = strips.size(1);
  gemm.right_stride = width;
  for (int64_t column = 0; column < gemm.n_columns; column += width) {
    Gemm strip = gemm;
    strip.n_columns = std::min(width, gemm.n_columns - column);
    strip.right = strips.const_data_ptr<float>() + column * gemm.n_terms;
    strip.output += column;
    if (gemm.bias != nullptr) strip.bias += column;
    multiply(strip);
  }
}

}  // namespace dropcast
