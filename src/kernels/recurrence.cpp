#include "kernels/recurrence.h"

#include <ATen/Parallel.h>

#include "kernels/gemm_vector.h"
#include "kernels/recurrence_vector.h"

namespace dropcast {

constexpr int64_t kStrip = 64;

at::Tensor prepare_recurrence(const at::Tensor& weight) {
  return pad_last_axis(weight.t(), kStrip).unflatten(1, {-1, kStrip}).transpose(0, 1).contiguous();
}

void run_recurrence(const Recurrence& layer) {
  const auto& [gates, prepared, first_state, cell, state_bias, is_reversed, states] = layer;
  constexpr int64_t kRowsAtOnce = 36;
  const int64_t n_steps = gates.size(0);
  const int64_t n_units = states.size(2);
  const int64_t width = prepared.size(0) * kStrip;
  const at::Tensor first = first_state.contiguous();
  const int64_t gate_stride = gates.stride(1);
  const int64_t state_stride = states.stride(1);
  const float* weights = prepared.const_data_ptr<float>();
  float* cells = cell.defined() ? cell.data_ptr<float>() : nullptr;
  const float* biases = cell.defined() ? nullptr : state_bias.const_data_ptr<float>();
  const auto run_rows = [&](Range rows, float* sums) {
    const float* before = first.const_data_ptr<float>() + rows.begin * n_units;
    int64_t before_stride = n_units;
    for (int64_t i = 0; i < n_steps; ++i) {
      const int64_t step = is_reversed ? n_steps - 1 - i : i;
      for (int64_t column = 0; column < width; column += kStrip) {
        multiply({rows.size(), n_units, kStrip, before, before_stride, weights + column * n_units,
                  kStrip, sums + column, width});
      }
      float* after = states.data_ptr<float>() + step * states.stride(0) + rows.begin * state_stride;
      const float* given =
          gates.const_data_ptr<float>() + step * gates.stride(0) + rows.begin * gate_stride;
      for (int64_t row = 0; row < rows.size(); ++row) {
        if (cells != nullptr) {
          step_lstm(given + row * gate_stride, sums + row * width, n_units,
                    cells + (rows.begin + row) * n_units, after + row * state_stride);
        } else {
          step_gru(given + row * gate_stride, sums + row * width, n_units, biases,
                   before + row * before_stride, after + row * state_stride);
        }
      }
      before = after;
      before_stride = state_stride;
    }
  };
  at::parallel_for(0, states.size(1), kRowsAtOnce, [&](int64_t begin, int64_t end) {
    std::vector<float> sums(kRowsAtOnce * width);
    for (int64_t row = begin; row < end; row += kRowsAtOnce)
      run_rows({row, std::min(row + kRowsAtOnce, end)}, sums.data());
  });
}

}  // namespace dropcast
