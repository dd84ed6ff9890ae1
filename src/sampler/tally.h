#pragma once

#include <optional>

#include "sampler/estimate.h"
#include "sampler/sampler.h"

namespace dropcast {

/// When a row has had enough samples.
struct StoppingRule {
  int64_t block = 32;               ///< Rows stop at multiples of this.
  std::optional<double> tolerance;  ///< Of the standard error of ...
  int64_t n_judged = 1;             ///< ... this many features, the first.
  bool are_probabilities = false;   ///< Whether those are.
  /// The samples of a block are not independent, so the means of blocks are tallied too.
  bool tallies_blocks = false;
  std::vector<double> rates;  ///< Of the dropout that is on.
};

/// The statistics of one batch on one rank, as its samples are drawn.
class Tally {
 public:
  Tally(Sampler& sampler, SharedRows rows, StoppingRule rule);

  /// Draws the next samples for the rows that have not stopped. If the rule looks at blocks,
  /// `samples` starts at the edge of one. `kept` is as for `Sampler::run_sampled`, with NaN for
  /// the samples that a row does not get.
  void draw(Range samples, const at::Tensor& kept = {});

  /// In place of that, for a rule without a tolerance: all samples' [rows, samples, features].
  void take(const at::Tensor& features);

  /// These are for merging with other ranks' tallies, which needs a rule without a tolerance.
  Moments& samples() { return samples_; }
  Moments& blocks() { return blocks_; }
  Estimate estimate() const;
  /// Lets the boundary values go, once all samples are drawn.
  void drop_boundary() { rows_.boundary.clear(); }

 private:
  void draw_block(Range samples, const at::Tensor& kept);
  /// For the rows that have not stopped.
  Estimate estimate_open_rows() const;
  void retire_rows();

  Sampler& sampler_;
  StoppingRule rule_;
  SharedRows rows_;       ///< Those that have not stopped.
  at::Tensor positions_;  ///< Theirs in the batch. Undefined until a row has stopped.
  Moments samples_;
  Moments blocks_;
  /// With a tolerance: the largest and the least of the whole blocks' sums of squares.
  at::Tensor largest_squares_;
  at::Tensor least_squares_;
  Estimate stopped_;  ///< For the whole batch, and right for the rows that have stopped.
};

}  // namespace dropcast
