#pragma once

#include <array>
#include <map>

#include "support/tensors.h"

namespace dropcast {

using Box = std::array<Range, 3>;

Shape shape_of(const Box& box);
Box overlap_of(const Box& first, const Box& second);
/// The part of a tensor whose last three axes cover `whole`.
at::Tensor view_box(const at::Tensor& tensor, const Box& whole, const Box& part);

/// The windows of one case, placed as by MONAI's `sliding_window_inference`, in C order.
///
/// Each has a block: its voxels that no later window has. The blocks tile the case.
class Windows {
 public:
  Windows(Shape shape, Shape window, double overlap);

  const Shape& window_shape() const { return window_; }
  int64_t size() const {
    return std::ssize(starts_[0]) * std::ssize(starts_[1]) * std::ssize(starts_[2]);
  }
  /// It reaches over both edges of a case that is smaller.
  Box window(int64_t index) const;
  Box block(int64_t index) const;
  /// Those that a window adds to, its own first.
  Shape blocks_under(int64_t index) const;
  /// The most voxels that are in blocks which are begun and not finished.
  int64_t most_open_voxels() const;

  /// [windows, channels, x, y, z], with zeros outside the case.
  at::Tensor cut(const at::Tensor& image, Range indices) const;
  /// The numbers by which the windows draw their masks: the case's key, and their places.
  at::Tensor row_ids(uint32_t case_key, Range indices) const;

 private:
  std::array<size_t, 3> position(int64_t index) const;
  Box whole() const { return {{{0, shape_[0]}, {0, shape_[1]}, {0, shape_[2]}}}; }

  Shape shape_;
  Shape window_;
  std::array<Shape, 3> starts_;
};

/// Averages the outputs of the windows, sample by sample.
class Blender {
 public:
  /// `windows` must outlive it.
  Blender(const Windows& windows, bool is_gaussian, at::Device device);

  /// Takes each window's [samples, outputs, x, y, z] in order, and gives that of its block.
  at::Tensor add(int64_t index, const at::Tensor& outputs);

 private:
  struct Open {
    at::Tensor sums;
    at::Tensor weights;
  };

  const Windows& windows_;
  at::Tensor weights_;
  std::map<int64_t, Open> open_;
};

}  // namespace dropcast
