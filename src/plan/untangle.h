#pragma once

#include "model/model.h"

namespace dropcast {

/// Marks the op of a dropout whose readers could not be told from those of its input.
struct Tangled {};

/// In eval mode, dropout hands back its very input, and a tracer can't tell the two apart
/// afterwards: it records `h + f(drop(h))` as `d = drop(h); d + f(d)`. This gives each reader the
/// value that it has in training, where the module structure or the recorded source line shows it.
Graph untangle_dropout(const Model& model);

}  // namespace dropcast
