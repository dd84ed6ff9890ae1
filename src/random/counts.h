#pragma once

// Binomial and Poisson numbers, from uniform ones by their inverse distribution functions.

#include <cmath>

#include "gpu/team.h"

namespace dropcast {

/// An item is one element. The time for one grows with its standard deviation.
struct CountWork {
  const double* uniform = nullptr;
  const double* size = nullptr;    ///< The number of trials, or Poisson's mean.
  const double* chance = nullptr;  ///< Of a trial. Null for Poisson.
  double* counts = nullptr;

  DROPCAST_HOST_DEVICE void operator()(Solo /*team*/, int64_t item) const {
    if (chance == nullptr) {
      counts[item] = search(uniform[item], size[item], 0, INFINITY);
      return;
    }
    const double n = size[item];
    const double p = chance[item];
    // Counting the rarer outcome keeps the first term from underflowing.
    counts[item] = p > 0.5 ? n - search(uniform[item], n * (1 - p), 1 - p, n)
                           : search(uniform[item], n * p, p, n);
  }

  /// The least count whose distribution function reaches `u`. Poisson has a `p` of 0. The sum
  /// starts where less lies below it than the uniform numbers can tell.
  static DROPCAST_HOST_DEVICE double search(double u, double mean, double p, double n) {
    if (!(mean > 0 && mean < INFINITY)) return mean == 0 ? 0 : NAN;
    const double reach = 8 * std::sqrt(mean) + 16;
    double k = mean > reach ? std::floor(mean - reach) : 0;
    double log_term = p == 0 ? k * std::log(mean) - mean - lgamma_of(k + 1)
                             : k * std::log(p) + (n - k) * std::log1p(-p);
    if (p > 0 && k > 0) log_term += lgamma_of(n + 1) - lgamma_of(k + 1) - lgamma_of(n - k + 1);
    double term = std::exp(log_term);
    double sum = term;
    while (sum < u && k < n && k < mean + reach) {
      term *= (p == 0 ? mean : (n - k) * p / (1 - p)) / (k + 1);
      sum += term;
      k += 1;
    }
    return k;
  }

  /// The host's own writes to a global.
  static DROPCAST_HOST_DEVICE double lgamma_of(double x) {
#ifdef __CUDA_ARCH__
    return lgamma(x);
#else
    int sign = 0;
    return ::lgamma_r(x, &sign);
#endif
  }
};

/// Queues the kernel on the current stream.
void counts_on_gpu(const CountWork& work, int64_t n_items);

}  // namespace dropcast
