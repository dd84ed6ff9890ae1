// One direction of an LSTM or GRU layer in CPU float32, whose products with the input are made
// already.

#pragma once

#include "support/tensors.h"

namespace dropcast {

/// The recurrent weight, as [strips, units, 64].
at::Tensor prepare_recurrence(const at::Tensor& weight);

struct Recurrence {
  at::Tensor
      gates;  ///< [steps, rows, 4 or 3 units], contiguous along its last axis, like `states`.
  at::Tensor prepared;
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
