#pragma once

#include "support/file.h"
#include "support/tensors.h"

namespace dropcast {

struct EncodedImage {
  std::string name;
  std::string bytes;
};

bool is_image(const File& file);

/// A JPEG or PNG as uint8 [height, width, 3], as PIL's `convert("RGB")` gives it. Refuses a corrupt
/// one, by name.
at::Tensor decode_colours(const EncodedImage& file);

/// A grey or palette PNG as uint8 [height, width, 1]: the numbers that it stores.
at::Tensor decode_mask(const EncodedImage& file);

}  // namespace dropcast
