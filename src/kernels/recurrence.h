// One direction of an LSTM or GRU layer in CPU float32.

#pragma once

#include "support/tensors.h"

namespace dropcast {

/// Its weights are from `prepare_strips`.
struct Recurrence {
  /// [steps, rows, n], contiguous along its last axis, like `states`. Without `input_weights` it
  /// is their product already, with the bias.
  at::Tensor inputs;
  at::Tensor input_weights;
  at::Tensor input_bias;
  at::Tensor state_weights;
  at::Tensor first_state;
  /// An LSTM's is a contiguous [rows, units], and is updated. A GRU has none, but the bias that its
  /// last gate adds to the state's product.
  at::Tensor cell;
  at::Tensor state_bias;
  bool is_reversed = false;
  at::Tensor states;  ///< [steps, rows, units], to be written.
};

void run_recurrence(const Recurrence& layer);

}  // namespace dropcast
