// One direction of an LSTM layer in CPU float32, whose products with the input are made already.

#pragma once

#include "support/tensors.h"

namespace dropcast {

/// The recurrent weight, as [strips, units, 16].
at::Tensor prepare_recurrence(const at::Tensor& weight);

/// `gates` is [steps, rows, 4 units] and `states` [steps, rows, units], each contiguous along its
/// last axis. `cell` is a contiguous [rows, units], and is updated.
void run_recurrence(const at::Tensor& gates, const at::Tensor& prepared,
                    const at::Tensor& first_state, const at::Tensor& cell, bool is_reversed,
                    const at::Tensor& states);

}  // namespace dropcast
