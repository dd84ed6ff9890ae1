#include <ATen/Parallel.h>

#include <cmath>
#include <numeric>

#include "kernels/group_norm_kernel.h"
#include "support/range.h"

namespace dropcast {
namespace {

/// A count, a mean, and the sum of squared distances from it.
struct Spread {
  double n = 0;
  double mean = 0;
  double squares = 0;

  void merge(const Spread& other) {
    const double shift = other.mean - mean;
    const double weight = other.n / (n + other.n);
    squares += other.squares + shift * shift * weight * n;
    mean += shift * weight;
    n += other.n;
  }
};

/// Adds rows of `width` numbers, whose channels take turns. Both passes find them in the cache.
void add_rows(const float* x, int64_t n_rows, int64_t width, std::vector<float>& room,
              std::vector<Spread>& channels) {
  room.assign(2 * width, 0);
  float* means = room.data();
  float* squares = means + width;
  for (int64_t row = 0; row < n_rows; ++row) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i) means[i] += x[row * width + i] - x[i];
  }
  for (int64_t i = 0; i < width; ++i) means[i] = x[i] + means[i] / static_cast<float>(n_rows);
  for (int64_t row = 0; row < n_rows; ++row) {
#pragma omp simd
    for (int64_t i = 0; i < width; ++i)
      squares[i] += (x[row * width + i] - means[i]) * (x[row * width + i] - means[i]);
  }
  for (int64_t i = 0; i < width; ++i)
    channels[i % channels.size()].merge({static_cast<double>(n_rows), means[i], squares[i]});
}

void scale_item(const GroupScales& work, int64_t item) {
  constexpr int64_t kRowsAtOnce = 128;
  const int64_t n_channels = work.n_channels;
  // A row has several lines, if they are too short for a few vectors.
  const int64_t width = n_channels * (n_channels < 32 ? 32 / std::gcd(n_channels, 32) : 1);
  const float* x = static_cast<const float*>(work.x) + item * work.n_lines * n_channels;
  std::vector<Spread> channels(n_channels);
  std::vector<float> room;
  for (int64_t n_left = work.n_lines * n_channels; n_left > 0;) {
    const int64_t length = std::min(width, n_left);
    const int64_t n_rows = std::min(n_left / length, kRowsAtOnce);
    add_rows(x, n_rows, length, room, channels);
    x += n_rows * length;
    n_left -= n_rows * length;
  }
  for (int64_t group = 0; group < work.n_groups; ++group) {
    const Range members = Range{0, n_channels}.share(group, work.n_groups);
    Spread all;
    for (int64_t c = members.begin; c < members.end; ++c)
      all.merge({channels[c].n, channels[c].mean + work.shift[c], channels[c].squares});
    for (int64_t c = members.begin; c < members.end; ++c) {
      const double scale = work.weight[c] / std::sqrt(all.squares / all.n + work.epsilon);
      work.scales[item * n_channels + c] = static_cast<float>(scale);
      work.offsets[item * n_channels + c] =
          static_cast<float>(work.bias[c] + (work.shift[c] - all.mean) * scale);
    }
  }
}

}  // namespace

void group_scales_on_cpu(GroupScales work) {
  at::parallel_for(0, work.n_items, ceil_div(1 << 16, work.n_lines * work.n_channels),
                   [&](int64_t begin, int64_t end) {
                     for (int64_t item = begin; item < end; ++item) scale_item(work, item);
                   });
}

}  // namespace dropcast
