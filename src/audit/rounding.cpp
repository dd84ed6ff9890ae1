#include "audit/rounding.h"

namespace dropcast {

void Rounding::merge(const Rounding& other) {
  n_rows += other.n_rows;
  mean_shift = std::max(mean_shift, other.mean_shift);
  variance_change = std::max(variance_change, other.variance_change);
  added_variance = std::max(added_variance, other.added_variance);
}

Rounding RoundingGauge::measure(const Tensors& inputs, const at::Tensor& row_id) const {
  constexpr int64_t kMostTileBytes = 64 << 20;
  Tile tile{options_.device, 1};
  tile.length = plan_.full_length();
  const Tensors boundary = plan_.shared.run(inputs, tile);
  const Tensors exact_boundary = exact_.shared.run(inputs, tile);
  tile.seed = options_.seed;
  tile.row_ids = row_id;
  const int64_t n_at_once =
      plan_.takes_one_sample ? 1 : ceil_div(kMostTileBytes, exact_.sampled_cost.peak_bytes);
  const int64_t part = row_id.item<int64_t>() % plan_.parts.size();
  std::vector<Moments> exact(plan_.sampled.graph().outputs.size());
  std::vector<Moments> errors(exact.size());
  for (; tile.first_sample < kSamples; tile.first_sample += n_at_once) {
    tile.n_samples = std::min(n_at_once, kSamples - tile.first_sample);
    const Tensors rounded = plan_.run_tail(plan_.sampled.run(boundary, tile), part, tile);
    const Tensors unrounded = exact_.run_tail(exact_.sampled.run(exact_boundary, tile), part, tile);
    for (size_t i = 0; i < exact.size(); ++i) {
      if (rounded[i].numel() == 0) continue;
      const at::Tensor a = rounded[i].to(at::kDouble).reshape({1, tile.n_samples, -1});
      const at::Tensor b = unrounded[i].to(at::kDouble).reshape({1, tile.n_samples, -1});
      errors[i].merge(Moments::of((a - b).masked_fill((a == b) | b.isnan(), 0)));
      exact[i].merge(Moments::of(b.nan_to_num(0, 0, 0)));
    }
  }
  Rounding worst;
  for (size_t i = 0; i < exact.size(); ++i) {
    if (exact[i].n_samples > 0) worst.merge(judge(exact[i], errors[i]));
  }
  worst.n_rows = 1;
  return worst;
}

// Rounding has a bias, which stays, and a noise, which averages out like the samples' own.
Rounding RoundingGauge::judge(const Moments& exact, const Moments& errors) const {
  // Stratified samples can be worth several times as many independent ones.
  constexpr double kStratifiedGain = 8;
  const auto n = static_cast<double>(n_samples_);
  const at::Tensor variance = exact.variance();
  const at::Tensor noise = errors.variance();
  const at::Tensor bias_squared = (errors.mean().square() - noise / kSamples).clamp_min(0);
  const at::Tensor error_squared = variance / (n * (options_.stratum > 0 ? kStratifiedGain : 1));
  const at::Tensor has_rounding = (noise != 0) | (errors.mean() != 0);
  const auto mean_of = [&](const at::Tensor& shares, const at::Tensor& counts) {
    const at::Tensor bounded = shares.nan_to_num(1).clamp_max(1).masked_fill(~counts, 0);
    return (bounded.sum() / (counts | (variance > 0)).sum().clamp_min(1)).item<double>();
  };
  const double added = mean_of(noise / variance, noise != 0);
  return {0, std::sqrt(mean_of((bias_squared + noise / n) / error_squared, has_rounding)),
          std::min(added + 2 * std::sqrt(added / n), 1.0), added};
}

}  // namespace dropcast
