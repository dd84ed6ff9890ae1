#pragma once

#include <map>

#include "support/errors.h"
#include "support/tensors.h"

namespace dropcast {

/// Where a volume's voxels lie.
struct VoxelSpace {
  at::Tensor affine;  ///< float64 [4, 4], from x, y and z to the world.
  Shape shape;        ///< x, y and z.
  /// What a NIfTI header says of that, to be written again. Empty if the volume is from no file.
  std::map<std::string, std::vector<double>> fields;
  int nifti_version = 1;
  double unit_mm = 1;

  /// float64 [3]: a voxel's edges.
  at::Tensor spacing() const { return axes().square().sum(0).sqrt(); }
  double voxel_ml() const {
    return std::abs(at::linalg_det(axes() * unit_mm).item<double>()) / 1000;
  }
  at::Tensor axes() const { return affine.slice(0, 0, 3).slice(1, 0, 3); }
};

/// Refuses unless each voxel of the one lies within a tenth of a voxel of the other's.
inline void check_same_grid(const VoxelSpace& first, const VoxelSpace& second,
                            const std::string& first_name, const std::string& second_name) {
  if (first.shape != second.shape) {
    refuse("{} is on another grid than {}: its shape is {}, not {}", second_name, first_name,
           shape_text(second.shape), shape_text(first.shape));
  }
  const at::Tensor far_corner =
      at::tensor({first.shape[0], first.shape[1], first.shape[2], int64_t{1}});
  const at::Tensor shift = ((first.affine - second.affine).abs() * far_corner).sum(1).max();
  if ((shift > 0.1 * first.spacing().min()).item<bool>())
    refuse("{} is on another grid than {}: their affines differ", second_name, first_name);
}

/// Rows have a number of 32 bits, and a window takes that of its first voxel.
constexpr double kMostVoxels = 4294967295.0;

}  // namespace dropcast
