#pragma once

#include <functional>
#include <string>
#include <vector>

#include "data/array_store.h"

namespace dropcast {

inline const std::string kThumbnails = "most_uncertain_pictures";

/// If the rows that `read_row` gives are images, stores small copies of those at `positions`.
void store_thumbnails(ArrayStore& store, const Shape& positions,
                      const std::function<at::Tensor(int64_t)>& read_row);

/// Each stored thumbnail as a PNG data URL.
std::vector<std::string> thumbnail_urls(const ArrayStore& store);

}  // namespace dropcast
