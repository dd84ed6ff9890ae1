#pragma once

#include "tasks/pixels.h"

namespace dropcast {

/// One case's prediction against its labels, structure by structure.
class Overlap {
 public:
  explicit Overlap(const Pixels& pixels);

  /// Some pixels, as maps on the host. A label of -1 is left out.
  void add(const at::Tensor& prediction, const at::Tensor& entropy, const at::Tensor& labels);
  /// float64 [structures]. It is NaN for one that is neither predicted nor labelled.
  at::Tensor dice() const;
  /// All that `OverlapScores` needs of the case, as float64 numbers that can be stored.
  at::Tensor record() const;

 private:
  struct Errors {
    double n_missed = 0;
    double n_added = 0;

    double dice(double n_labelled) const {
      return 2 * (n_labelled - n_missed) / (2 * n_labelled - n_missed + n_added);
    }
  };

  /// The mean over the labelled structures, given the errors of each.
  double mean_dice(const std::vector<Errors>& errors) const;

  std::vector<double> n_labelled_;
  // By the pixels' entropy, in rising order.
  std::vector<double> n_pixels_;
  std::vector<std::vector<Errors>> errors_;  ///< Empty for a bin without any.
};

/// The means over cases.
class OverlapScores {
 public:
  void add(const at::Tensor& record);
  /// To the "metrics" and the "curves". It adds nothing if no case has a labelled structure.
  void add_to(Json& result) const;

 private:
  at::Tensor sums_;
  at::Tensor counts_;
};

}  // namespace dropcast
