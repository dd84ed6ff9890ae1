#include "sampler/tiling.h"

#include <algorithm>
#include <cmath>

namespace dropcast {
namespace {

constexpr int64_t kMiB = 1 << 20;

/// On the CPU, values should stay in the core's cache. But each run reads all of the weights, so
/// large weights are worth a larger run.
int64_t items_per_run(const Cost& cost, const Workload& work) {
  const int64_t n_bytes = work.gpu_bytes > 0 ? std::min(work.gpu_bytes / 16, 2048 * kMiB)
                                             : std::clamp(2 * cost.weight_bytes, kMiB, 48 * kMiB);
  return std::max<int64_t>(n_bytes / cost.peak_bytes, 1);
}

/// Cuts `n` into equal pieces of at most about `most`.
int64_t even_piece(int64_t n, int64_t most, int64_t unit) {
  return std::min(n, round_up(ceil_div(n, ceil_div(n, whole_units(most, unit))), unit));
}

/// Dividing pays if the shared part is a real share of a rank's work, and takes longer to compute
/// than its results take to send.
bool should_divide(const Plan& plan, const Workload& work) {
  const double flops_per_byte = work.gpu_bytes > 0 ? 2000 : 100.0 * work.n_threads;
  const Cost& shared = plan.shared_cost;
  return work.group_size > 1 && work.n_rows > 1 &&
         shared.flops > 0.1 * plan.sampled_cost.flops * static_cast<double>(work.n_samples) &&
         shared.flops > flops_per_byte * static_cast<double>(shared.output_bytes);
}

/// A step must be long enough to hide its overhead, and short enough to stop or checkpoint soon.
int64_t rows_per_step(const Plan& plan, const Workload& work, int n_dividing,
                      bool sorts_by_length) {
  const bool is_gpu = work.gpu_bytes > 0;
  // Trimmed rows go through the shared part tile by tile.
  const int64_t boundary_bytes = sorts_by_length ? 0 : plan.shared_cost.output_bytes;
  const int64_t row_bytes = work.input_row_bytes + boundary_bytes + 16 * work.n_features;
  const double row_flops = plan.shared_cost.flops / n_dividing +
                           plan.sampled_cost.flops * static_cast<double>(work.n_samples);
  // Several batches are in flight, so they stay small, unless large rows need more to fill a run.
  const int64_t one_run =
      items_per_run(plan.shared_cost, work) * work.n_threads * n_dividing * row_bytes;
  const int64_t most_bytes =
      is_gpu ? std::min(work.gpu_bytes / 32,
                        std::clamp(256 * row_bytes * n_dividing, 32 * kMiB, 256 * kMiB))
             : std::clamp(one_run, kMiB * work.n_threads,
                          (row_bytes < kMiB / 8 ? 1 : 8) * kMiB * work.n_threads);
  // Rows of about one length are easier to find among many.
  const double most_flops = (is_gpu ? 1e13 : 5e10 * work.n_threads) * (sorts_by_length ? 32 : 1);
  return std::max<int64_t>(
      std::min<int64_t>(most_bytes / row_bytes, std::llround(most_flops / (row_flops + 1))), 1);
}

/// A graph keeps its memory, so it gets only a small share of the card's.
int64_t launch_bound_items(const Plan& plan, const Workload& work) {
  constexpr double kLaunchSeconds = 8e-6;
  constexpr double kFlopsPerSecond = 2e13;
  constexpr double kBytesPerSecond = 1e12;
  constexpr int64_t kStatisticsLaunches = 10;
  const Cost& cost = plan.sampled_cost;
  const int64_t n_bytes = cost.peak_bytes + 16 * work.n_features;
  const double item_s =
      cost.flops / kFlopsPerSecond + static_cast<double>(n_bytes) / kBytesPerSecond;
  const auto n_launches =
      static_cast<double>(std::ssize(plan.sampled.graph().nodes) + kStatisticsLaunches);
  return std::min<int64_t>(std::llround(n_launches * kLaunchSeconds / item_s),
                           work.gpu_bytes / 256 / n_bytes);
}

}  // namespace

int64_t rows_in_tile(const Tiling& tiling, int64_t n_samples) {
  const int64_t n_rows = tiling.tile_rows * std::max<int64_t>(tiling.tile_samples / n_samples, 1);
  return tiling.trims ? std::min(n_rows, tiling.shared_rows) : n_rows;
}

std::optional<Tiling> shrink_tiling(Tiling tiling, int64_t n_rows, int64_t n_samples) {
  n_rows = std::min(n_rows, n_samples == 0 ? tiling.shared_rows : rows_in_tile(tiling, n_samples));
  n_samples = std::min(n_samples, tiling.tile_samples);
  if (n_rows <= 1 && n_samples <= 1) return std::nullopt;
  const int64_t half = std::max<int64_t>(n_rows / 2, 1);
  if (n_samples == 0) {
    tiling.shared_rows = half;
  } else {
    tiling.tile_rows = half;
    tiling.tile_samples = n_rows > 1 ? n_samples : n_samples / 2;
  }
  tiling.replayed_items = 0;
  return tiling;
}

Tiling choose_tiling(const Plan& plan, const Workload& work) {
  Tiling tiling;
  const int64_t n_items = items_per_run(plan.sampled_cost, work);
  // One counter serves a block of samples, so a smaller tile wastes draws.
  const bool fits_block =
      !plan.parts.divides_rows() && plan.sampled_cost.peak_bytes * kBlockSamples <= 64 * kMiB;
  int64_t block = fits_block || n_items >= kBlockSamples ? kBlockSamples : 1;
  if (plan.shares_work_in_tile && plan.sampled_cost.peak_bytes <= kMiB) block = 64;
  tiling.tile_samples = plan.takes_one_sample ? 1 : even_piece(work.run_samples, n_items, block);
  tiling.tile_rows = std::max<int64_t>(n_items / tiling.tile_samples, 1);
  if (plan.draws_weights()) {
    // Its samples run in turn, so only their weights and their features are held together.
    const bool holds_block = plan.drawn_bytes * kBlockSamples <= 256 * kMiB;
    tiling.tile_samples = holds_block ? std::min<int64_t>(work.run_samples, kBlockSamples) : 1;
    tiling.tile_rows =
        std::clamp<int64_t>(8 * kMiB / (4 * work.n_features * tiling.tile_samples), 1, n_items);
    tiling.keeps_weights = work.n_rows > tiling.tile_rows;
  }
  tiling.shared_rows = items_per_run(plan.shared_cost, work);
  tiling.divides_shared = should_divide(plan, work);
  tiling.trims = plan.trimming && !tiling.divides_shared;
  if (work.gpu_bytes > 0 && plan.rewrites == Rewrites::kAll && !plan.parts.divides_rows())
    tiling.replayed_items = launch_bound_items(plan, work);
  const int n_dividing = tiling.divides_shared ? work.group_size : 1;
  const int64_t most_rows = rows_per_step(plan, work, n_dividing, tiling.trims);
  // Each thread and each dividing rank should get as many rows as the others, if memory allows.
  int64_t step = int64_t{n_dividing} * work.n_threads;
  if (step > 4 * most_rows) step = std::min<int64_t>(n_dividing, 4 * most_rows);
  tiling.batch_rows = work.batch_rows > 0 ? std::min(work.batch_rows, work.n_rows)
                                          : even_piece(work.n_rows, most_rows, step);
  tiling.keeps_weights |= plan.draws_weights() && work.n_rows > tiling.batch_rows;
  return tiling;
}

}  // namespace dropcast
