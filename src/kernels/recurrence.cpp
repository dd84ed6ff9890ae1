#include "kernels/recurrence.h"

#include <ATen/Parallel.h>

#include "kernels/recurrence_vector.h"
#include "kernels/strips.h"

namespace dropcast {
namespace {

/// Some rows of one step.
struct StepRows {
  float* first;
  int64_t stride;

  float* operator[](int64_t row) const { return first + row * stride; }
};

StepRows rows_at(const at::Tensor& sequence, int64_t step, int64_t row) {
  return {sequence.data_ptr<float>() + step * sequence.stride(0) + row * sequence.stride(1),
          sequence.stride(1)};
}

void multiply_gates(StepRows left, int64_t n_rows, const at::Tensor& prepared, const float* bias,
                    int64_t n_gates, StepRows output) {
  multiply_strips({.n_rows = n_rows,
                   .n_columns = n_gates,
                   .left = left.first,
                   .left_stride = left.stride,
                   .output = output.first,
                   .output_stride = output.stride,
                   .bias = bias},
                  prepared);
}

void run_rows(const Recurrence& layer, const at::Tensor& first_state, Range rows) {
  const int64_t n_steps = layer.states.size(0);
  const int64_t n_units = layer.states.size(2);
  const bool is_lstm = layer.cell.defined();
  const int64_t n_gates = (is_lstm ? 4 : 3) * n_units;
  const at::Tensor sums = at::empty({2, rows.size(), round_up(n_gates, 32) + 16});
  const StepRows from_state = rows_at(sums, 0, 0);
  float* cells = is_lstm ? layer.cell.data_ptr<float>() + rows.begin * n_units : nullptr;
  const float* biases = layer.state_bias.const_data_ptr<float>();
  StepRows before = rows_at(first_state, 0, rows.begin);
  for (int64_t i = 0; i < n_steps; ++i) {
    const int64_t step = layer.is_reversed ? n_steps - 1 - i : i;
    StepRows from_input = rows_at(layer.inputs, step, rows.begin);
    if (layer.input_weights.defined()) {
      multiply_gates(from_input, rows.size(), layer.input_weights,
                     layer.input_bias.const_data_ptr<float>(), n_gates, rows_at(sums, 1, 0));
      from_input = rows_at(sums, 1, 0);
    }
    multiply_gates(before, rows.size(), layer.state_weights, nullptr, n_gates, from_state);
    const StepRows after = rows_at(layer.states, step, rows.begin);
    for (int64_t row = 0; row < rows.size(); ++row) {
      if (is_lstm) {
        step_lstm(from_input[row], from_state[row], n_units, cells + row * n_units, after[row]);
      } else {
        step_gru(from_input[row], from_state[row], n_units, biases, before[row], after[row]);
      }
    }
    before = after;
  }
}

}  // namespace

void run_recurrence(const Recurrence& layer) {
  constexpr int64_t kRowsAtOnce = 36;
  const at::Tensor first_state = layer.first_state.contiguous().unsqueeze(0);
  at::parallel_for(0, layer.states.size(1), kRowsAtOnce, [&](int64_t begin, int64_t end) {
    const int64_t n_pieces = ceil_div(end - begin, kRowsAtOnce);
    for (int64_t piece = 0; piece < n_pieces; ++piece)
      run_rows(layer, first_state, Range{begin, end}.share(piece, n_pieces));
  });
}

}  // namespace dropcast
