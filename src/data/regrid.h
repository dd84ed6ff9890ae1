#pragma once

#include <functional>
#include <optional>

#include "data/voxel_space.h"
#include "dropcast/settings.h"

namespace dropcast {

/// Between a case's own grid and the one that the model sees, as MONAI's `Orientation` and
/// `Spacing` have it. Tensors have their channels first, and then three axes.
///
/// The own grid has its axes in the order of the files that are written, so for a volume with a
/// space z comes first. A range along that first axis is a slab.
class Regrid {
 public:
  /// `shape` is x, y, z. Refuses settings that need a space, if there is none.
  Regrid(const Shape& shape, const std::optional<VoxelSpace>& space, const ReadSettings& settings);

  const Shape& own_shape() const { return own_shape_; }
  const Shape& model_shape() const { return model_shape_; }
  /// The model's axis that slabs lie along.
  int64_t slab_axis() const { return std::ranges::find(axes_, 0) - axes_.begin(); }
  /// The size of one of the model's voxels, in own ones.
  double voxel_ratio() const { return steps_[0] * steps_[1] * steps_[2]; }

  /// A view of x, y and z in the own grid's order.
  at::Tensor own_order(const at::Tensor& values) const;
  /// From the own grid. The result is contiguous.
  at::Tensor to_model(at::Tensor values) const;
  /// A slab of the own grid, by linear interpolation. `read` gives a range of the model's along
  /// `slab_axis`.
  at::Tensor to_own(Range slab, const std::function<at::Tensor(Range)>& read) const;

 private:
  void orient(const VoxelSpace& space, const std::string& codes);
  bool shares_first_voxel(const VoxelSpace& space, const std::vector<double>& spacing) const;
  void space_out(const VoxelSpace& space, std::vector<double> wanted);

  bool is_reversed_;
  Shape own_shape_;
  // For each of the model's axes.
  Shape model_shape_;
  Shape axes_ = {0, 1, 2};
  std::array<bool, 3> is_flipped_{};
  std::array<double, 3> steps_{1, 1, 1};  ///< In own voxels, like the next.
  std::array<double, 3> origins_{};
};

/// Clips one row of floats, [channels, ...], and normalises it by its own values, in place.
void adjust_intensity(const at::Tensor& row, const ReadSettings& settings);

}  // namespace dropcast
