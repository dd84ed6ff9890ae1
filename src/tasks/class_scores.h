#pragma once

#include <array>

#include "tasks/ranking.h"

namespace dropcast {

/// Accumulates the metrics of class probabilities against labels, in memory that does not grow
/// unless it ranks them.
class ClassScores {
 public:
  ClassScores(int64_t n_classes, int64_t top_k, bool ranks);

  /// `probabilities` is [n, classes] and `labels` is int64 [n].
  void add(const at::Tensor& probabilities, const at::Tensor& labels);
  /// All that it has counted, unless it ranks, as float64 numbers that can be stored and added.
  at::Tensor totals() const;
  void add_totals(const at::Tensor& totals);
  /// "metrics", "curves" and "confusion". Empty if nothing was added.
  Json result() const;
  /// Adds mIoU and Dice, over the classes that occur in the labels or the predictions.
  void add_overlap(Json& metrics) const;

 private:
  static constexpr int64_t kMostConfusedClasses = 64;
  static constexpr int kBins = 15;
  static constexpr int kEntropyBins = 20;

  struct Bin {
    int64_t n = 0;
    int64_t n_right = 0;
    double confidence = 0;
  };
  struct Class {
    int64_t n_labelled = 0;
    int64_t n_predicted = 0;
    int64_t n_right = 0;
  };

  /// Returns whether the prediction is right.
  bool add_one(const float* probabilities, int64_t label);
  template <typename Self, typename Visit>
  static void for_each_total(Self& self, const Visit& visit);

  int64_t top_k_;
  bool ranks_;
  int64_t n_ = 0;
  int64_t n_in_top_k_ = 0;
  double nll_ = 0;
  double brier_ = 0;
  std::array<Bin, kBins> bins_{};
  std::array<Bin, kEntropyBins> entropy_bins_{};
  std::vector<Class> classes_;
  Shape confusion_;  ///< By label and then prediction. It is empty for many classes.
  std::vector<Ranked> ranked_;
};

}  // namespace dropcast
