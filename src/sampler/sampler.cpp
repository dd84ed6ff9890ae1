#include "sampler/sampler.h"

#include <ATen/Parallel.h>

#include <atomic>

namespace dropcast {

Sampler::Sampler(const Plan& plan, FeatureMap features, Tiling tiling, at::Device device,
                 uint64_t seed)
    : plan_(plan), features_(std::move(features)), tiling_(tiling), device_(device), seed_(seed) {}

int64_t Sampler::n_workers() const { return device_.is_cpu() ? at::get_num_threads() : 1; }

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

Tensors Sampler::run_shared(const Tensors& inputs) const {
  if (plan_.shared.graph().nodes.empty()) return plan_.shared.run(inputs, {});
  const Range rows{0, inputs.at(0).size(0)};
  const int64_t n_runs =
      std::min(rows.size(), round_up(ceil_div(rows.size(), tiling_.shared_rows), n_workers()));
  const int64_t length = plan_.padded(ceil_div(rows.size(), n_runs));
  std::vector<Tensors> pieces(ceil_div(rows.size(), length));
  run_all(std::ssize(pieces), [&](int64_t index) {
    const Range piece = rows.piece(index, length);
    const Tile tile{device_, plan_.padded(piece.size())};
    pieces[index] = take_rows(
        plan_.shared.run(pad_rows(take_rows(inputs, piece), tile.n_rows), tile), {0, piece.size()});
  });
  return join_rows(pieces);
}

Features Sampler::run_tile(const SharedRows& rows, Range samples, bool is_plain) const {
  const int64_t n_rows = plan_.padded(rows.size());
  const Tile tile{device_, n_rows, samples.size(), samples.begin, seed_, pad_rows(rows.ids, n_rows),
                  is_plain};
  Tensors outputs = plan_.sampled.run(pad_rows(rows.boundary, n_rows), tile);
  for (at::Tensor& output : outputs) {
    output = take_rows(output.unflatten(0, {n_rows, samples.size()}), {0, rows.size()});
  }
  return features_(outputs, rows.labels);
}

Moments Sampler::run(const SharedRows& rows, Range samples, bool is_plain,
                     const at::Tensor& kept) const {
  // Fewer samples than planned leave room for more rows.
  const int64_t tile_rows =
      tiling_.tile_rows * std::max<int64_t>(tiling_.tile_samples / samples.size(), 1);
  const int64_t n_row_pieces = ceil_div(rows.size(), tile_rows);
  // Tiles start at the edge of a block of samples, where they have room for one.
  const bool aligns =
      tiling_.tile_samples >= kBlockSamples && tiling_.tile_samples < samples.size();
  const Range aligned{samples.begin - (aligns ? samples.begin % kBlockSamples : 0), samples.end};
  const Range tiles{0, ceil_div(aligned.size(), tiling_.tile_samples)};
  // With few rows, threads divide the samples too.
  const int64_t n_parts = n_row_pieces >= 4 * n_workers() ? 1 : std::min(tiles.size(), n_workers());
  std::vector<Moments> parts(n_row_pieces * n_parts);
  run_all(std::ssize(parts), [&](int64_t index) {
    const Range piece = Range{0, rows.size()}.piece(index / n_parts, tile_rows);
    const SharedRows piece_rows = rows.take(piece);
    const Range mine = tiles.share(index % n_parts, n_parts);
    for (int64_t tile = mine.begin; tile < mine.end; ++tile) {
      const Range drawn = aligned.piece(tile, tiling_.tile_samples).overlap(samples);
      const Features features = run_tile(piece_rows, drawn, is_plain);
      if (kept.defined()) {
        take_rows(kept, piece)
            .narrow(1, drawn.begin - samples.begin, drawn.size())
            .copy_(features.values.narrow(2, 0, kept.size(2)));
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

Moments Sampler::run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept) const {
  return run(rows, samples, false, kept);
}

Moments Sampler::run_plain(const SharedRows& rows) const { return run(rows, {0, 1}, true, {}); }

}  // namespace dropcast
