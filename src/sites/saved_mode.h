#pragma once

// What a file may have lost through the mode that its model was saved in.

#include "model/model.h"

namespace dropcast {

enum class SavedMode : uint8_t {
  /// Some part shows eval mode, so draws may be missing without a sign.
  kEvaluation,
  /// Nothing shows eval mode, and nothing but dropout shows train mode.
  kDropoutTraining,
  kTraining,
  kOurExport,
};

SavedMode find_saved_mode(const Model& model);

/// Dropout that is off hands back its very input, and a tracer can't tell the two apart afterwards:
/// it records `h + f(drop(h))` as `d = drop(h); d + f(d)`. This marks the results of such dropout
/// that have several uses, some of which may be uses of its input.
std::vector<bool> find_tangled(const Model& model);

}  // namespace dropcast
