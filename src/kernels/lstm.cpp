#include "kernels/lstm.h"

#include <ATen/Parallel.h>

#include "kernels/gemm_vector.h"
#include "kernels/lstm_vector.h"

namespace dropcast {

at::Tensor prepare_recurrence(const at::Tensor& weight) {
  return pad_last_axis(weight.t(), 16).unflatten(1, {-1, 16}).transpose(0, 1).contiguous();
}

void run_recurrence(const at::Tensor& gates, const at::Tensor& prepared,
                    const at::Tensor& first_state, const at::Tensor& cell, bool is_reversed,
                    const at::Tensor& states) {
  constexpr int64_t kRowsAtOnce = 24;
  const int64_t n_steps = gates.size(0);
  const int64_t n_units = cell.size(1);
  const int64_t width = prepared.size(0) * 16;
  const at::Tensor first = first_state.contiguous();
  const auto run_rows = [&](Range rows, float* sums) {
    const float* before = first.const_data_ptr<float>() + rows.begin * n_units;
    int64_t before_stride = n_units;
    for (int64_t i = 0; i < n_steps; ++i) {
      const int64_t step = is_reversed ? n_steps - 1 - i : i;
      for (int64_t column = 0; column < width; column += 16) {
        multiply({rows.size(), n_units, 16, before, before_stride,
                  prepared.const_data_ptr<float>() + column * n_units, 16, sums + column, width});
      }
      float* after =
          states.data_ptr<float>() + step * states.stride(0) + rows.begin * states.stride(1);
      const float* given =
          gates.const_data_ptr<float>() + step * gates.stride(0) + rows.begin * gates.stride(1);
      for (int64_t row = 0; row < rows.size(); ++row) {
        step_lstm(given + row * gates.stride(1), sums + row * width, n_units,
                  cell.data_ptr<float>() + (rows.begin + row) * n_units,
                  after + row * states.stride(1));
      }
      before = after;
      before_stride = states.stride(1);
    }
  };
  at::parallel_for(0, cell.size(0), kRowsAtOnce, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(kRowsAtOnce * width);
    for (int64_t row = begin; row < end; row += kRowsAtOnce)
      run_rows({row, std::min(row + kRowsAtOnce, end)}, sums.data());
  });
}

}  // namespace dropcast
