#include "sampler/tally.h"

namespace dropcast {
namespace {

/// A row that stops as soon as its error looks small stops too early whenever a rare, large change
/// has not come yet. So its error is that after this many more such changes, as in Agresti and
/// Coull's interval.
constexpr double kUnseenChanges = 3;

/// Enough samples for each unit to be both dropped and kept, in all but 1% of the rows.
int64_t least_samples(const StoppingRule& rule) {
  constexpr double kExpectedTimes = 5;
  int64_t n_samples = 2 * rule.block;
  for (const double rate : rule.rates) {
    if (rate > 0 && rate < 1)
      n_samples = std::max<int64_t>(
          n_samples,
          std::llround(kExpectedTimes / std::clamp(std::min(rate, 1 - rate), 1e-9, 1.0)));
  }
  return n_samples;
}

/// `all` with the rows at `positions` taken from `some`.
Estimate overlay(Estimate all, const at::Tensor& positions, const Estimate& some) {
  for (const auto part : {&Estimate::mean, &Estimate::variance, &Estimate::error,
                          &Estimate::n_samples, &Estimate::log_density}) {
    if ((all.*part).defined()) all.*part = (all.*part).index_copy(0, positions, some.*part);
  }
  return all;
}

}  // namespace

Tally::Tally(Sampler& sampler, SharedRows rows, StoppingRule rule)
    : sampler_(sampler), rule_(std::move(rule)), rows_(std::move(rows)) {}

void Tally::draw(Range samples, const at::Tensor& kept) {
  if (!rule_.tolerance && !rule_.tallies_blocks)
    return samples_.merge(sampler_.run_sampled(rows_, samples, kept));
  if (kept.defined() && rule_.tolerance) kept.fill_(NAN);
  for (int64_t first = 0; first < samples.size() && rows_.size() > 0; first += rule_.block) {
    const Range block = samples.piece(first / rule_.block, rule_.block);
    draw_block(block, kept.defined() ? kept.narrow(1, first, block.size()) : kept);
    if (rule_.tolerance && block.size() == rule_.block) retire_rows();
  }
}

void Tally::take(const at::Tensor& features) {
  samples_ = Moments::of(features);
  if (rule_.tallies_blocks)
    blocks_ = Moments::of(features.unfold(1, rule_.block, rule_.block).mean(-1));
}

void Tally::draw_block(Range samples, const at::Tensor& kept) {
  const at::Tensor own =
      kept.defined() && positions_.defined() ? take_rows(kept, {0, rows_.size()}).clone() : kept;
  const Moments block = sampler_.run_sampled(rows_, samples, own);
  if (!own.is_same(kept)) kept.index_copy_(0, positions_, own);
  if (rule_.tallies_blocks && samples.size() == rule_.block)
    blocks_.merge(Moments::of(block.mean().unsqueeze(1)));
  if (rule_.tolerance && !rule_.are_probabilities && samples.size() == rule_.block) {
    const at::Tensor squares = block.values.select(-1, 1).clone();
    largest_squares_ =
        largest_squares_.defined() ? at::maximum(largest_squares_, squares) : squares;
    least_squares_ = least_squares_.defined() ? at::minimum(least_squares_, squares) : squares;
  }
  samples_.merge(block);
}

Estimate Tally::estimate_open_rows() const {
  Estimate now = Estimate::of(samples_, blocks_, Strata::of(rule_.block, rule_.rates));
  const auto n = static_cast<double>(samples_.n_samples);
  if (!rule_.tolerance || n < 2 || (!rule_.are_probabilities && !largest_squares_.defined()))
    return now;
  // A probability can change by 1. Of any other value, the largest change so far shows as what one
  // block's squares have over another's.
  const at::Tensor squared_change =
      rule_.are_probabilities ? at::ones_like(now.error) : largest_squares_ - least_squares_;
  now.error = (now.error.square() + squared_change * (kUnseenChanges / (n * (n - 1)))).sqrt();
  return now;
}

void Tally::retire_rows() {
  if (!rule_.are_probabilities && samples_.n_samples < least_samples(rule_)) return;
  const Estimate now = estimate_open_rows();
  const at::Tensor error = now.error.narrow(1, 0, rule_.n_judged).amax(1);
  // A row that has not changed yet shows nothing of its changes. A NaN stops, and is reported with
  // the results.
  const at::Tensor open =
      ((error >= rule_.tolerance.value_or(0)) | (error == 0)).nonzero().flatten();
  if (open.numel() == rows_.size()) return;
  stopped_ = positions_.defined() ? overlay(stopped_, positions_, now) : now;
  positions_ = positions_.defined() ? positions_.index_select(0, open) : open;
  rows_ = rows_.pick(open.cpu());
  largest_squares_ = pick_rows(largest_squares_, open);
  least_squares_ = pick_rows(least_squares_, open);
  for (Moments* moments : {&samples_, &blocks_}) {
    moments->values = pick_rows(moments->values, open);
    moments->log_sum = pick_rows(moments->log_sum, open);
  }
}

Estimate Tally::estimate() const {
  const Estimate now = estimate_open_rows();
  return positions_.defined() ? overlay(stopped_, positions_, now) : now;
}

}  // namespace dropcast
