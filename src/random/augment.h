#pragma once

// Random transforms with torchvision's meaning. Each is a pure function of its input and of random
// numbers that a site draws, so it runs on the rank's device and repeats exactly.

#include <string>
#include <vector>

#include "support/tensors.h"

namespace dropcast {

class Transform {
 public:
  /// Reads "rotate:20" and the like. Refuses anything else, saying what there is.
  explicit Transform(const std::string& spec);

  const std::string& name() const { return name_; }
  /// The uniform numbers that it takes for each image. With 0, one normal number for each element.
  int64_t n_draws() const;
  bool moves_pixels() const;
  /// Whether it clamps, and so needs values from 0 to 1.
  bool needs_unit_range() const;
  /// Refuses rows that it can't work on.
  void check_rows(const at::Tensor& rows) const;

  at::Tensor apply(const at::Tensor& images, const at::Tensor& draws) const;
  /// Moves the pixels of `maps` back to where they were in images of `size`. Those that had left
  /// the frame become 0.
  at::Tensor undo(const at::Tensor& maps, const at::Tensor& draws, at::IntArrayRef size) const;

 private:
  at::Tensor warp(const at::Tensor& images, const at::Tensor& draws, at::IntArrayRef size,
                  double direction) const;

  std::string name_;
  std::vector<double> numbers_;
};

}  // namespace dropcast
