#pragma once

#include <string>

#include "model/op.h"

namespace dropcast {

/// The Python arithmetic on sizes that an exported graph calls ("_operator.floordiv",
/// "torch.sym_max"), or null if `target` is something else.
OpPtr find_size_op(const std::string& target);

}  // namespace dropcast
