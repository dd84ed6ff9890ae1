#include "sampler/sampler.h"

#include <ATen/Parallel.h>

#include <atomic>

namespace dropcast {

Sampler::Sampler(const Plan& plan, FeatureMap features, SamplerOptions options)
    : plan_(plan), features_(std::move(features)), options_(std::move(options)) {}

int64_t Sampler::n_workers() const { return options_.device.is_cpu() ? at::get_num_threads() : 1; }

// Whole tiles are the cheapest work to divide. With too few of them, each op divides itself.
void Sampler::run_all(int64_t n_jobs, const std::function<void(int64_t)>& job) const {
  std::atomic<int64_t> next = 0;
  const auto work = [&](int64_t /*begin*/, int64_t /*end*/) {
    const c10::InferenceMode inference;
    for (int64_t index = next++; index < n_jobs; index = next++) job(index);
  };
  if (n_workers() == 1 || n_jobs < n_workers()) return work(0, 1);
  at::parallel_for(0, n_workers(), 1, work);
}

Tensors Sampler::share_piece(const Tensors& inputs) const {
  const int64_t n_rows = inputs[0].size(0);
  const Tile tile{options_.device, plan_.padded(n_rows)};
  return take_rows(plan_.shared.run(pad_rows(inputs, tile.n_rows), tile), {0, n_rows});
}

Tensors Sampler::run_shared(const Tensors& inputs) const {
  if (options_.trimming) return inputs;
  if (plan_.shared.graph().nodes.empty()) return plan_.shared.run(inputs, {});
  const Range rows{0, inputs.at(0).size(0)};
  const int64_t n_runs = std::min(
      rows.size(), round_up(ceil_div(rows.size(), options_.tiling.shared_rows), n_workers()));
  const int64_t length = plan_.padded(ceil_div(rows.size(), n_runs));
  std::vector<Tensors> pieces(ceil_div(rows.size(), length));
  run_all(std::ssize(pieces), [&](int64_t index) {
    pieces[index] = share_piece(take_rows(inputs, rows.piece(index, length)));
  });
  return join_rows(pieces);
}

Features Sampler::run_tile(const SharedRows& rows, Range samples, bool is_plain) const {
  const int64_t n_rows = plan_.padded(rows.size());
  const Tile tile{options_.device, n_rows,          samples.size(),
                  samples.begin,   options_.seed,   pad_rows(rows.ids, n_rows),
                  is_plain,        options_.stratum};
  Tensors outputs = plan_.sampled.run(pad_rows(rows.boundary, n_rows), tile);
  if (options_.trimming) outputs = options_.trimming->restore(std::move(outputs));
  for (at::Tensor& output : outputs) {
    output = take_rows(output.unflatten(0, {n_rows, samples.size()}), {0, rows.size()});
  }
  return features_(outputs, rows.labels);
}

Moments Sampler::run(const SharedRows& rows, Range samples, bool is_plain,
                     const at::Tensor& kept) const {
  // Fewer samples than planned leave room for more rows.
  int64_t tile_rows = options_.tiling.tile_rows *
                      std::max<int64_t>(options_.tiling.tile_samples / samples.size(), 1);
  if (options_.trimming) tile_rows = std::min(tile_rows, options_.tiling.shared_rows);
  const int64_t n_row_pieces = ceil_div(rows.size(), tile_rows);
  // Tiles start at the edge of a block of samples, where they have room for one.
  const bool aligns = options_.tiling.tile_samples >= kBlockSamples &&
                      options_.tiling.tile_samples < samples.size();
  const Range aligned{samples.begin - (aligns ? samples.begin % kBlockSamples : 0), samples.end};
  const Range tiles{0, ceil_div(aligned.size(), options_.tiling.tile_samples)};
  // With few rows, threads divide the samples too.
  const int64_t n_parts = n_row_pieces >= 4 * n_workers() ? 1 : std::min(tiles.size(), n_workers());
  std::vector<Moments> parts(n_row_pieces * n_parts);
  run_all(std::ssize(parts), [&](int64_t index) {
    const Range piece = Range{0, rows.size()}.piece(index / n_parts, tile_rows);
    SharedRows piece_rows = rows.take(piece);
    if (const auto& trimming = options_.trimming) {
      const auto length = trimming->lengths(piece_rows.boundary).max().item<int64_t>();
      // Fewer distinct lengths mean fewer kernels for the libraries to prepare.
      piece_rows.boundary = share_piece(trimming->trim(
          piece_rows.boundary, std::min(round_up(length, 4), trimming->full_length)));
    }
    const Range mine = tiles.share(index % n_parts, n_parts);
    for (int64_t tile = mine.begin; tile < mine.end; ++tile) {
      const Range drawn = aligned.piece(tile, options_.tiling.tile_samples).overlap(samples);
      const Features features = run_tile(piece_rows, drawn, is_plain);
      if (kept.defined()) {
        take_rows(kept, piece)
            .narrow(1, drawn.begin - samples.begin, drawn.size())
            .copy_(features.saved.defined() ? features.saved
                                            : features.values.narrow(2, 0, kept.size(2)));
      }
      parts[index].merge(Moments::of(features.values, features.log_density));
    }
  });
  std::vector<Tensors> pieces;
  for (int64_t first = 0; first < std::ssize(parts); first += n_parts) {
    for (int64_t part = 1; part < n_parts; ++part) parts[first].merge(parts[first + part]);
    pieces.push_back({parts[first].values, parts[first].log_sum});
  }
  const Tensors joined = join_rows(pieces);
  return {samples.size(), joined[0], joined[1]};
}

Moments Sampler::run_by_length(const SharedRows& rows, Range samples, bool is_plain,
                               const at::Tensor& kept) const {
  if (!options_.trimming) return run(rows, samples, is_plain, kept);
  // The longest go first, so that threads finish together.
  const at::Tensor order = options_.trimming->lengths(rows.boundary)
                               .argsort(/*stable=*/true, 0, /*descending=*/true)
                               .to(options_.device);
  const Moments sorted = run(rows.pick(order), samples, is_plain, kept);
  const at::Tensor back = order.argsort();
  if (kept.defined()) kept.copy_(pick_rows(kept, back));
  return {sorted.n_samples, pick_rows(sorted.values, back), pick_rows(sorted.log_sum, back)};
}

Moments Sampler::run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept) const {
  return run_by_length(rows, samples, false, kept);
}

Moments Sampler::run_plain(const SharedRows& rows) const {
  return run_by_length(rows, {0, 1}, true, {});
}

}  // namespace dropcast
