#pragma once

// One reader for each format, in a file of its own.

#include "data/source.h"

namespace dropcast {

using Reader = std::unique_ptr<Source>(const FilePtr&, const Location&, const ReadRequest&);

/// They are tried in this order, and give null for a file that is not of their format. Tables take
/// what is left.
#define DROPCAST_READERS                                                                     \
  open_npy, open_npz, open_torch_save, open_safetensors, open_hdf5, open_image, open_volume, \
      open_table
Reader DROPCAST_READERS;

std::unique_ptr<Source> open_image_folder(const Location& location, const ReadRequest& request);
/// Null for a folder without NIfTI files.
std::unique_ptr<Source> open_volume_folder(const Location& location, const ReadRequest& request);
/// Whether it is a NIfTI file, or a folder of them.
bool holds_volumes(const std::filesystem::path& path);

}  // namespace dropcast
