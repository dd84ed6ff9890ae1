// Single-file NIfTI 1 and 2, plain or gzipped, with nibabel's reading of each field.

#pragma once

#include "data/voxel_space.h"
#include "support/file.h"

namespace dropcast {

struct NiftiHeader {
  VoxelSpace space;
  int64_t n_channels = 1;
  at::ScalarType dtype = at::kFloat;
  int64_t data_offset = 0;
  bool is_big_endian = false;
  double slope = 1;
  double intercept = 0;
};

bool is_nifti(const File& file);

/// Refuses one that is damaged, or promises more than the file could hold.
NiftiHeader read_nifti_header(const File& file);

/// [channels, x, y, z], with x the fastest in memory. It is float32 if the file scales its values.
at::Tensor read_nifti(const File& file, const NiftiHeader& header);

/// Writes a .nii.gz file from front to back.
class NiftiWriter {
 public:
  /// With `n_channels` 0 it has no fourth axis.
  NiftiWriter(const std::filesystem::path& path, const VoxelSpace& space, int64_t n_channels,
              at::ScalarType dtype);

  /// The next values in the file's order, which has x the fastest and the channels the slowest.
  void append(const at::Tensor& values);
  /// Makes the file whole and durable.
  void close();

 private:
  void compress(const void* data, int64_t n_bytes, bool is_last);

  File file_;
  at::ScalarType dtype_;
  int64_t n_written_ = 0;
  std::shared_ptr<void> stream_;
};

}  // namespace dropcast
