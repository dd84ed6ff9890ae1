#pragma once

#include <string>
#include <vector>

#include "data/array_store.h"

namespace dropcast {

inline const std::string kThumbnails = "most_uncertain_pictures";
/// Where a job has made a picture of each row, to choose those from.
inline const std::string kRowPictures = "column.pictures";

/// Whether a row like this one is an image.
bool is_picture(const at::Tensor& row);

/// uint8 [256, 3]. The background is black.
at::Tensor class_colours();
/// uint8 [height, width] as a PNG with those colours for a palette.
std::string classes_png(const at::Tensor& classes);

/// Small copies of these images, as uint8 [rows, height, width, 3].
at::Tensor to_thumbnails(const at::Tensor& rows);
void store_thumbnails(ArrayStore& store, const at::Tensor& pixels);

/// Each stored thumbnail as a PNG data URL.
std::vector<std::string> thumbnail_urls(const ArrayStore& store);

}  // namespace dropcast
