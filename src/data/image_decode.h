#pragma once

#include "support/file.h"
#include "support/tensors.h"

namespace dropcast {

bool is_image(const File& file);

/// A JPEG or PNG as uint8 [height, width, 3], as PIL's `convert("RGB")` gives it. Refuses a corrupt
/// one, by name.
at::Tensor decode_colours(const File& file);

/// A grey or palette PNG as uint8 [height, width, 1]: the numbers that it stores.
at::Tensor decode_mask(const File& file);

}  // namespace dropcast
