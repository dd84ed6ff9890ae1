#pragma once

#include "tasks/classes.h"

namespace dropcast {

/// A segmentation's classes, for any number of pixels. Tensors are [..., planes, pixels], on any
/// device, and all is float32.
///
/// There is one map, or for a multi-label model one for each label. A structure is a class other
/// than the background, which is class 0, or else a label.
class Pixels {
 public:
  explicit Pixels(Classes classes);

  int64_t n_outputs() const { return classes_.output_shape[0]; }
  int64_t n_classes() const { return classes_.n_classes; }
  bool is_multi_label() const { return classes_.is_multi_label; }
  int64_t n_probabilities() const { return is_multi_label() ? n_outputs() : n_classes(); }
  int64_t n_maps() const { return is_multi_label() ? n_outputs() : 1; }
  int64_t n_structures() const { return is_multi_label() ? n_outputs() : n_classes() - 1; }

  /// From [samples, outputs, pixels].
  at::Tensor probabilities(const at::Tensor& outputs) const;
  // From probabilities to maps.
  at::Tensor entropy(const at::Tensor& p) const;
  at::Tensor prediction(const at::Tensor& p) const;
  /// From a prediction to a plane for each structure, with 1 inside it.
  at::Tensor structures(const at::Tensor& prediction) const;

  /// From [maps, pixels], or one-hot planes, to int32 maps with -1 for the pixels to ignore.
  at::Tensor check_labels(const at::Tensor& labels, int64_t row) const;
  /// As `Classes` has them for so many pixels.
  Classes classes(int64_t n_pixels) const;

 private:
  Classes classes_;
};

}  // namespace dropcast
