#pragma once

#include "tasks/output_kind.h"
#include "tasks/task.h"

namespace dropcast {

/// How a row of a model's output is read as class probabilities.
///
/// A row has one or more units (itself, its tokens, its pixels or its labels), each with a
/// distribution over the classes. Tensors here are [..., units..., classes].
struct Classes {
  /// `has_classes_first`: the model's class axis follows the rows, as in segmentation.
  Classes(const TaskSettings& settings, const Analysis& model, bool has_classes_first);

  OutputKind kind = OutputKind::kLogits;
  Shape output_shape;
  Shape unit_shape;
  int64_t n_classes = 2;
  bool is_classes_first = false;
  bool is_multi_label = false;
  bool is_binary = false;  ///< The model gives one value for each unit.
  int64_t ignore_index = 0;

  int64_t n_units() const { return c10::multiply_integers(unit_shape); }
  /// The shape of a row of mean.npy.
  Shape stored_shape() const;
  /// The class axis in a tensor whose last axes are `stored_shape()`. Not for multi-label.
  int64_t stored_axis() const { return is_classes_first ? -1 - std::ssize(unit_shape) : -1; }

  /// From outputs [rows, samples, ...] to probabilities, with `stored_shape()` as the last axes.
  at::Tensor to_stored(const at::Tensor& output) const;
  /// A view of stored probabilities with the classes last, or for multi-label a copy.
  at::Tensor classes_last(const at::Tensor& stored) const;
  at::Tensor from_classes_last(const at::Tensor& probabilities) const;

  /// As `Task::check_labels`. Gives int32 [rows, units...], with -1 for those to ignore.
  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const;

  /// Calls `visit(probabilities [n, classes], labels [n])` for all units that are not ignored.
  void for_each_labelled(
      const Source& mean, const Source& labels,
      const std::function<void(const at::Tensor&, const at::Tensor&)>& visit) const;
};

}  // namespace dropcast
