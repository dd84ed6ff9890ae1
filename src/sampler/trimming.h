#pragma once

#include <optional>

#include "plan/plan.h"

namespace dropcast {

/// How to run padded sequences at about their own length. The length is along axis 1.
struct Trimming {
  int64_t full_length = 0;
  int64_t least_length = 2;
  std::vector<size_t> inputs;   ///< Those that have the length axis.
  std::vector<size_t> markers;  ///< Those of them in which zeros mark the padding.
  std::vector<size_t> outputs;  ///< Those that have the length axis.

  /// int64 [rows] on the host: each row's length without its padding.
  at::Tensor lengths(const Tensors& rows) const;
  Tensors trim(Tensors rows, int64_t length) const;
  /// Fills the outputs with zeros up to the full length.
  Tensors restore(Tensors trimmed) const;
};

/// Pads the examples, and gives a trimming if the plan's outputs are the same with and without that
/// padding, on the same masks. Outputs that have the length axis rule it out, unless the task
/// `ignores_padding`. `specs` are those of the plan's inputs.
std::optional<Trimming> find_trimming(const Plan& plan, const std::vector<InputSpec>& specs,
                                      const Tensors& examples, bool ignores_padding);

}  // namespace dropcast
