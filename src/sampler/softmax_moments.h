// A softmax over classes and the statistics of its samples, without storing any probability.

#pragma once

#include "gpu/team.h"

namespace dropcast {

/// Logits are [rows, samples, units, classes]. A row's features are the probabilities, each unit's
/// entropy, and if it `has_votes` whether each class is the most probable.
struct ClassLayout {
  int64_t n_units = 1;
  int64_t n_classes = 2;
  bool has_classes_first = false;  ///< Among the features, and in the logits' shape.
  bool has_votes = false;

  DROPCAST_HOST_DEVICE int64_t n_logits() const { return n_units * n_classes; }
  DROPCAST_HOST_DEVICE int64_t n_features() const {
    return n_logits() * (has_votes ? 2 : 1) + n_units;
  }
};

/// Of one unit's softmax: a probability is `exp(logit - top) * factor`.
struct alignas(16) Normaliser {
  float top, factor, entropy;
  int32_t best;
};

struct SoftmaxMoments {
  static constexpr int64_t kFewClasses = 8;

  ClassLayout layout;
  int64_t n_rows = 0;
  int64_t n_samples = 0;
  const float* logits = nullptr;
  int64_t item_stride = 0;  ///< From one sample, or a row's last, to the next.
  int64_t unit_stride = 0;
  int64_t class_stride = 0;
  /// Room for [rows, samples, units]. Null for up to `kFewClasses`, each of which finds its own.
  Normaliser* normalisers = nullptr;
  double* pairs = nullptr;  ///< As in `Moments`.
};

/// Queues its kernels on the current stream.
void softmax_moments_on_gpu(const SoftmaxMoments& work);

}  // namespace dropcast
