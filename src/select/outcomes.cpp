#include "select/outcomes.h"

#include <ATen/Parallel.h>

#include "kernels/gemm_vector.h"
#include "select/entropy_vector.h"

namespace dropcast {
namespace {

at::Tensor entropy_on_gpu(const at::Tensor& rows, const Outcomes& outcomes) {
  constexpr int64_t kValuesInPiece = 32 << 20;
  const Tensors pieces = rows.split(ceil_div(kValuesInPiece, rows.size(1) * outcomes.size()));
  return at::cat(collect(pieces, [&](const at::Tensor& piece) {
    const at::Tensor mixed = at::mm(piece.flatten(0, 1), outcomes.posteriors);
    return at::special_entr(mixed)
        .mul_(outcomes.weights)
        .view({piece.size(0), -1})
        .sum(1, false, at::kDouble);
  }));
}

// A line is one class of one row. A strip of the posteriors stays in cache for many lines.
at::Tensor entropy_on_cpu(const at::Tensor& rows, const Outcomes& outcomes) {
  constexpr int64_t kStrip = 256;
  constexpr int64_t kLines = 6;
  const int64_t n_samples = rows.size(2);
  const at::Tensor lines = rows.contiguous().view({-1, n_samples});
  const Tensors weights = pad_last_axis(outcomes.weights, 16).split(kStrip);
  const Tensors strips = collect(pad_last_axis(outcomes.posteriors, 16).split(kStrip, 1),
                                 [](const at::Tensor& strip) { return strip.contiguous(); });
  at::Tensor sums = at::zeros({lines.size(0)}, at::kDouble);
  auto* sum = sums.data_ptr<double>();
  const auto* first_line = lines.const_data_ptr<float>();
  at::parallel_for(0, lines.size(0), ceil_div(1 << 16, outcomes.size()),
                   [&](int64_t begin, int64_t end) {
                     alignas(64) std::array<float, kLines * kStrip> mixed{};
                     for (size_t strip = 0; strip < strips.size(); ++strip) {
                       const int64_t width = weights[strip].size(0);
                       const auto* weight = weights[strip].const_data_ptr<float>();
                       const auto* posterior = strips[strip].const_data_ptr<float>();
                       for (int64_t line = begin; line < end; line += kLines) {
                         const int64_t n_lines = std::min(kLines, end - line);
                         multiply({n_lines, n_samples, width, first_line + line * n_samples,
                                   n_samples, posterior, width, mixed.data(), width});
                         add_weighted_entropies(mixed.data(), n_lines, width, weight, sum + line);
                       }
                     }
                   });
  return sums.view({rows.size(0), rows.size(1)}).sum(1);
}

}  // namespace

Outcomes Outcomes::of(const at::Tensor& likelihoods, at::Tensor weights) {
  const at::Tensor totals = likelihoods.sum(1, false, at::kDouble);
  if (!weights.defined()) weights = totals;
  // Those that are left out weigh less together than float32 resolves.
  const at::Tensor kept = ((weights > weights.mean() * 1e-9) & (totals > 0)).nonzero().flatten();
  weights = weights.index_select(0, kept);
  const at::Tensor posteriors =
      (likelihoods.index_select(0, kept) / totals.index_select(0, kept).unsqueeze(1))
          .to(at::kFloat);
  return {(weights / weights.sum()).to(at::kFloat), without_tiny(posteriors).t().contiguous()};
}

// Any grouping will do, so a few rounds of k-means are enough. The root of a probability has about
// the scale on which entropy changes.
Outcomes Outcomes::coarser(int64_t n_most) const {
  constexpr int kRounds = 3;
  const at::Tensor points = posteriors.t().sqrt();
  const at::Tensor masses = (posteriors * weights).t().contiguous();
  const at::Tensor marks = (at::arange(n_most, weights.options()) + 0.5) / n_most;
  const at::Tensor firsts = at::searchsorted(weights.cumsum(0), marks).clamp_max(size() - 1);
  at::Tensor centres = points.index_select(0, std::get<0>(at::unique_consecutive(firsts)));
  at::Tensor merged;
  for (int round = 0; round < kRounds; ++round) {
    const at::Tensor nearest = at::cat(collect(points.split(1024), [&](const at::Tensor& some) {
      return std::get<1>(at::mm(some, centres.t()).max(1));
    }));
    merged = at::zeros_like(centres).index_add_(0, nearest, masses);
    centres = (merged / merged.sum(1, true).clamp_min(1e-30)).sqrt();
  }
  return of(merged);
}

at::Tensor own_entropy(const at::Tensor& rows, const at::Tensor& weights) {
  if (!rows.is_cpu()) return at::special_entr(rows).mul_(weights).sum({1, 2}, false, at::kDouble);
  const at::Tensor lines = pad_last_axis(rows.flatten(1), 16);
  const at::Tensor line_weights = pad_last_axis(weights.repeat({rows.size(1)}), 16);
  at::Tensor sums = at::zeros({rows.size(0)}, at::kDouble);
  add_weighted_entropies(lines.const_data_ptr<float>(), lines.size(0), lines.size(1),
                         line_weights.const_data_ptr<float>(), sums.data_ptr<double>());
  return sums;
}

at::Tensor entropy_given(const at::Tensor& rows, const Outcomes& outcomes) {
  return rows.is_cpu() ? entropy_on_cpu(rows, outcomes) : entropy_on_gpu(rows, outcomes);
}

}  // namespace dropcast
