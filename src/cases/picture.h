#pragma once

#include "cases/case.h"

namespace dropcast {

/// A case's least certain slice, or all of an image, in panels side by side: as it is, and under
/// the prediction, any labels, and the entropy.
class CasePicture {
 public:
  /// Both must outlive it.
  CasePicture(const Case& one, const Pixels& pixels) : case_(one), pixels_(pixels) {}

  /// The maps of each slab, in order.
  void add(Range slab, const at::Tensor& prediction, const at::Tensor& entropy);
  /// uint8 [height, width, 3], of one size for all cases.
  at::Tensor draw() const;

 private:
  bool is_volume() const { return case_.grid.own_shape()[0] > 1 && case_.grid.own_shape()[2] > 1; }
  /// The prediction, the labels, the entropy and the image, as [4, depths, ...].
  at::Tensor planes_of(Range slab, const at::Tensor& prediction, const at::Tensor& entropy) const;
  at::Tensor to_panels(at::Tensor planes) const;

  const Case& case_;
  const Pixels& pixels_;
  double most_entropy_ = -1;
  Tensors kept_;  ///< The slice so far, or some of an image's lines.
};

}  // namespace dropcast
