#pragma once

#include <cstdint>

namespace dropcast {

/// One step of one row. Its gates are `from_input` plus `from_state`, each [4, n_units] in
/// PyTorch's order. Updates `cell`, and writes the new state.
void step_lstm(const float* from_input, const float* from_state, int64_t n_units, float* cell,
               float* state);

/// The same for a GRU's three gates. `bias` goes with the last of `from_state`, and `state`
/// must not be `before`.
void step_gru(const float* from_input, const float* from_state, int64_t n_units, const float* bias,
              const float* before, float* state);

}  // namespace dropcast
