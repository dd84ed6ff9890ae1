#include "sampler/estimate.h"

#include <cmath>

namespace dropcast {

Estimate Estimate::of(const Moments& samples, const Moments& blocks, int64_t block_size) {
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
  }
  return {samples.mean(), variance, squared_error.sqrt_(),
          at::full({variance.size(0)}, n, variance.options()),
          samples.log_sum.defined() ? samples.log_sum - std::log(n) : at::Tensor()};
}

}  // namespace dropcast
