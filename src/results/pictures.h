#pragma once

#include <string>
#include <vector>

#include "data/array_store.h"

namespace dropcast {

inline const std::string kThumbnails = "most_uncertain_pictures";

/// Whether a row like this one is an image.
bool is_picture(const at::Tensor& row);

/// Stores small copies of these images.
void store_thumbnails(ArrayStore& store, const at::Tensor& rows);

/// Each stored thumbnail as a PNG data URL.
std::vector<std::string> thumbnail_urls(const ArrayStore& store);

}  // namespace dropcast
