#pragma once

#include "dropcast/settings.h"
#include "model/model.h"

namespace dropcast {

/// The outputs that `preprocess` may add after the model's own, in this order.
inline const std::string kSeenOutput = "<seen>";
inline const std::string kAugmentedOutput = "<augmented>";

/// Puts the random transforms, then the normalisation, before the model's first input, of which
/// `example` has some rows.
///
/// With `undoes_geometry`, each output is moved back to the input's frame, and `kSeenOutput` is 1
/// where the model saw a pixel and 0 elsewhere.
Model preprocess(Model model, const at::Tensor& example, const AugmentSettings& settings,
                 bool undoes_geometry);

}  // namespace dropcast
