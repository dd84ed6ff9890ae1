#include "sampler/moments.h"

#include <ATen/Parallel.h>

#include <algorithm>
#include <array>

#include "sampler/softmax_vector.h"

namespace dropcast {
namespace {

/// For a single feature, where the vectors run along the samples.
void summarise_line(const float* x, int64_t n_samples, double* pair) {
  double sum = 0;
  double squares = 0;
#pragma omp simd reduction(+ : sum) simdlen(8)
  for (int64_t s = 0; s < n_samples; ++s) sum += x[s];
  const double mean = sum / static_cast<double>(n_samples);
#pragma omp simd reduction(+ : squares) simdlen(8)
  for (int64_t s = 0; s < n_samples; ++s) squares += (x[s] - mean) * (x[s] - mean);
  pair[0] = mean;
  pair[1] = squares;
}

/// Two passes over a few columns at a time, without the float64 copy that ATen would need.
void summarise_on_cpu(const at::Tensor& samples, const at::Tensor& values) {
  constexpr int64_t kWidth = 64;
  const int64_t n_samples = samples.size(1);
  const int64_t n_features = samples.size(2);
  const int64_t n_per_row = ceil_div(n_features, kWidth);
  const auto* from = samples.const_data_ptr<float>();
  auto* to = values.data_ptr<double>();
  at::parallel_for(0, samples.size(0) * n_per_row, 1024, [&](int64_t begin, int64_t end) {
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t row = piece / n_per_row;
      const Range columns = Range{0, n_features}.piece(piece % n_per_row, kWidth);
      const float* x = from + row * n_samples * n_features + columns.begin;
      if (n_features == 1) {
        summarise_line(x, n_samples, to + 2 * row);
        continue;
      }
      std::array<double, kWidth> mean{};
      std::array<double, kWidth> squares{};
      for (int64_t s = 0; s < n_samples; ++s) {
        for (int64_t i = 0; i < columns.size(); ++i) mean[i] += x[s * n_features + i];
      }
      for (int64_t i = 0; i < columns.size(); ++i) mean[i] /= static_cast<double>(n_samples);
      for (int64_t s = 0; s < n_samples; ++s) {
        for (int64_t i = 0; i < columns.size(); ++i) {
          const double distance = x[s * n_features + i] - mean[i];
          squares[i] += distance * distance;
        }
      }
      double* pairs = to + 2 * (row * n_features + columns.begin);
      for (int64_t i = 0; i < columns.size(); ++i) {
        pairs[2 * i] = mean[i];
        pairs[2 * i + 1] = squares[i];
      }
    }
  });
}

/// float32 [items, units, classes].
at::Tensor units_of(const at::Tensor& logits, const ClassLayout& layout) {
  const at::Tensor all = logits.to(at::kFloat);
  return layout.has_classes_first ? all.reshape({-1, layout.n_classes, layout.n_units}).mT()
                                  : all.reshape({-1, layout.n_units, layout.n_classes});
}

}  // namespace

at::Tensor softmax_features(const at::Tensor& logits, const ClassLayout& layout) {
  if (!logits.is_cpu() || logits.scalar_type() != at::kFloat ||
      layout.n_classes > kMostVectorClasses)
    return {};
  const at::Tensor units = units_of(logits, layout);
  at::Tensor features = at::empty({logits.size(0), logits.size(1), layout.n_features()});
  at::parallel_for(0, units.size(0) * layout.n_units, 1 << 13, [&](int64_t begin, int64_t end) {
    softmax_vector(layout, units.const_data_ptr<float>(),
                   {units.stride(0), units.stride(1), units.stride(2)}, {begin, end},
                   features.data_ptr<float>());
  });
  return features;
}

Moments Moments::of(const at::Tensor& samples, const at::Tensor& log_densities) {
  const at::Tensor log_sum = log_densities.defined() ? log_densities.logsumexp(1) : at::Tensor();
  if (samples.is_cpu() && samples.scalar_type() == at::kFloat) {
    const at::Tensor values = at::empty({samples.size(0), samples.size(2), 2}, at::kDouble);
    summarise_on_cpu(samples.contiguous(), values);
    return {samples.size(1), values, log_sum};
  }
  const auto [variance, mean] = at::var_mean(samples.to(at::kDouble), 1, /*unbiased=*/false);
  return {samples.size(1), at::stack({mean, variance * samples.size(1)}, -1), log_sum};
}

Moments Moments::of_softmax(const at::Tensor& logits, const ClassLayout& layout) {
  const int64_t n_rows = logits.size(0);
  const int64_t n_samples = logits.size(1);
  const at::Tensor units = units_of(logits, layout);
  const int64_t n_normalised = layout.n_classes > SoftmaxMoments::kFewClasses ? units.size(0) : 0;
  const at::Tensor normalisers = at::empty({n_normalised, layout.n_units, 4}, units.options());
  const at::Tensor values =
      at::empty({n_rows, layout.n_features(), 2}, units.options().dtype(at::kDouble));
  softmax_moments_on_gpu(
      {layout, n_rows, n_samples, units.const_data_ptr<float>(), units.stride(0), units.stride(1),
       units.stride(2),
       n_normalised > 0 ? static_cast<Normaliser*>(normalisers.data_ptr()) : nullptr,
       values.data_ptr<double>()});
  return {n_samples, values, {}};
}

at::Tensor Moments::variance() const {
  return values.select(-1, 1) / std::max<int64_t>(n_samples - 1, 1);
}

void Moments::merge(const Moments& other) {
  if (other.n_samples == 0) return;
  if (n_samples == 0) {
    *this = other;
    return;
  }
  const double weight =
      static_cast<double>(other.n_samples) / static_cast<double>(n_samples + other.n_samples);
  const at::Tensor shift = other.mean() - mean();
  values.select(-1, 1)
      .add_(other.values.select(-1, 1))
      .addcmul_(shift, shift, weight * static_cast<double>(n_samples));
  mean().add_(shift, weight);
  if (log_sum.defined()) log_sum = at::logaddexp(log_sum, other.log_sum);
  n_samples += other.n_samples;
}

}  // namespace dropcast
