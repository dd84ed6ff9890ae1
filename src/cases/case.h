#pragma once

#include "data/regrid.h"
#include "tasks/pixels.h"

namespace dropcast {

/// One case, prepared for the model, as rank 0 has it.
struct Case {
  int64_t row = 0;
  std::string name;
  uint32_t key = 0;    ///< For its masks.
  int64_t n_axes = 3;  ///< Before any of size 1 were added.
  std::optional<VoxelSpace> space;
  Regrid grid;
  at::Tensor image;   ///< float32 [channels, x, y, z], on the model's grid.
  at::Tensor labels;  ///< [planes, ...] on its own grid, or undefined.

  /// Refuses one that can't be read, or whose labels have another shape.
  static Case read(const Inputs& inputs, int64_t position, const Settings& settings);

  /// Refuses labels that are no classes, and makes int16 maps of the others.
  void check_labels(const Pixels& pixels);
  /// The shape of what the model gets: one window, or else the whole case. It has as many axes as
  /// the model takes, so two for slices through a volume. Refuses one that does not fit.
  Shape window_for(const InputSpec& spec, const Shape& asked) const;
  /// An example for the model, which is the least likely to be empty.
  Batch middle_window(const Shape& window, double overlap, at::ScalarType dtype) const;
};

/// The inputs of the first rows, or for cases the first one's middle window.
Tensors first_rows_of(const Inputs& inputs, const Settings& settings, const InputSpec& spec,
                      int64_t n_most);

/// The folder of each case under `cases/`, by its position: its file's name, or else its row.
std::vector<std::string> name_cases(const Inputs& inputs, Range positions);

/// `shape` with axes of size 1 added, up to three.
Shape as_volume(Shape shape);

}  // namespace dropcast
