#include "sampler/estimate.h"

#include <boost/math/distributions/normal.hpp>
#include <boost/math/distributions/students_t.hpp>
#include <cmath>

namespace dropcast {

namespace {

/// An error from a few blocks is itself uncertain. Student's t widens it by this.
double widening(int64_t n_blocks) {
  constexpr double kUpperEnd = 0.975;
  return quantile(boost::math::students_t(static_cast<double>(n_blocks - 1)), kUpperEnd) /
         quantile(boost::math::normal(), kUpperEnd);
}

}  // namespace

Strata Strata::of(int64_t block_size, const std::vector<double>& rates) {
  Strata strata{block_size};
  for (const double rate : rates) {
    const double n_dropped = rate * static_cast<double>(block_size);
    const double fraction = n_dropped - std::floor(n_dropped);
    if (rate > 0 && rate < 1)
      strata.rounding_share =
          std::max(strata.rounding_share, fraction * (1 - fraction) / (n_dropped * (1 - rate)));
  }
  return strata;
}

Estimate Estimate::of(const Moments& samples, const Moments& blocks, const Strata& strata) {
  const int64_t block_size = strata.block_size;
  const auto n = static_cast<double>(samples.n_samples);
  at::Tensor variance = samples.variance();
  at::Tensor squared_error = variance / n;
  if (blocks.n_samples >= kLeastBlocks) {
    // Blocks are independent. The samples after the last whole one count as if they were too.
    const auto n_in_blocks = static_cast<double>(blocks.n_samples * block_size);
    squared_error = (blocks.variance() * (n_in_blocks * static_cast<double>(block_size)) +
                     variance * (n - n_in_blocks)) /
                    (n * n);
    // However samples are related, their spread about their own mean lacks just that mean's
    // variance.
    variance = variance * ((n - 1) / n) + squared_error;
    // Blocks that happen to round alike agree, and their mean is off all the same.
    squared_error = at::maximum(squared_error * std::pow(widening(blocks.n_samples), 2),
                                variance * (strata.rounding_share / n));
  }
  return {samples.mean(), variance, squared_error.sqrt_(),
          at::full({variance.size(0)}, n, variance.options()),
          samples.log_sum.defined() ? samples.log_sum - std::log(n) : at::Tensor()};
}

Estimate Estimate::pooled(const std::vector<Estimate>& members) {
  if (members.size() == 1) return members[0];
  const auto n_members = static_cast<double>(members.size());
  const auto average = [&](const auto& part) {
    at::Tensor sum = at::zeros_like(std::invoke(part, members[0]));
    for (const Estimate& member : members) sum += std::invoke(part, member);
    return sum.div_(n_members);
  };
  // As a shift from the first, the mean of members that agree is exactly theirs.
  const at::Tensor mean =
      average([&](const Estimate& member) { return member.mean - members[0].mean; }) +
      members[0].mean;
  const at::Tensor between =
      average([&](const Estimate& member) { return (member.mean - mean).square_(); });
  const at::Tensor n_samples = (average(&Estimate::n_samples) * n_members).round();
  const at::Tensor n = n_samples.unsqueeze(1);
  Estimate all{
      mean,
      (average(&Estimate::variance) * (n - n_members) + between * n) / (n - 1),
      (average([](const Estimate& member) { return member.error.square(); }) / n_members).sqrt_(),
      n_samples,
      {}};
  if (members[0].log_density.defined()) {
    all.log_density =
        at::stack(collect(members, &Estimate::log_density)).logsumexp(0) - std::log(n_members);
  }
  return all;
}

}  // namespace dropcast
