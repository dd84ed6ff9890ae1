#include "sampler/sampler.h"

#include <ATen/Parallel.h>

#include <atomic>

namespace dropcast {
namespace {

/// The positions of the rows that have a slot in the tap, if it wants one of these samples.
Shape find_tapped(const SharedRows& rows, Range samples) {
  Shape positions;
  if (!rows.tap || samples.overlap({rows.tap->sample, rows.tap->sample + 1}).empty())
    return positions;
  const auto slots = rows.slots.accessor<int64_t, 1>();
  for (int64_t row = 0; row < rows.size(); ++row) {
    if (slots[row] >= 0) positions.push_back(row);
  }
  return positions;
}

}  // namespace

Sampler::Sampler(const Plan& plan, const Measure& measure, SamplerOptions options)
    : plan_(plan), measure_(measure), options_(std::move(options)) {
  if (is_16_bits(plan.arithmetic) && !options_.device.is_cpu())
    overflow_ = at::zeros({1}, at::device(options_.device).dtype(at::kInt));
}

bool Sampler::has_overflowed() const { return overflow_.defined() && overflow_.item<int>() != 0; }

// A draw does not depend on its tile, so the work can start again in smaller ones.
template <typename Work>
auto Sampler::within_memory(int64_t n_rows, int64_t n_samples, const Work& work) {
  for (;;) {
    try {
      return work();
    } catch (const c10::OutOfMemoryError&) {
      const auto smaller = shrink_tiling(options_.tiling, n_rows, n_samples);
      if (!smaller) throw;
      options_.tiling = *smaller;
      replays_.clear();
      if (options_.on_shrinking) options_.on_shrinking(*smaller);
    }
  }
}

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

Tensors Sampler::share_piece(const Tensors& inputs, int64_t length) const {
  Tile tile{options_.device, inputs[0].size(0)};
  tile.length = length;
  tile.overflow = overflow_;
  return plan_.shared.run(inputs, tile);
}

Tensors Sampler::run_shared(const Tensors& inputs) {
  if (trims()) return inputs;
  if (plan_.shared.graph().nodes.empty()) return plan_.shared.run(inputs, {});
  return within_memory(inputs.at(0).size(0), 0, [&] { return share_in_pieces(inputs); });
}

Tensors Sampler::share_in_pieces(const Tensors& inputs) const {
  const Range rows{0, inputs[0].size(0)};
  const int64_t n_runs = std::min(
      rows.size(), round_up(ceil_div(rows.size(), options_.tiling.shared_rows), n_workers()));
  const int64_t length = ceil_div(rows.size(), n_runs);
  std::vector<Tensors> pieces(ceil_div(rows.size(), length));
  run_all(std::ssize(pieces), [&](int64_t index) {
    pieces[index] = share_piece(take_rows(inputs, rows.piece(index, length)), plan_.full_length());
  });
  return join_rows(pieces);
}

Tensors Sampler::measure_tile(const SharedRows& rows, const Tile& tile, int64_t n_saved) const {
  const auto run = [&] {
    return plan_.run_sampled(
        rows.boundary,
        options_.tiling.keeps_weights ? bank_.get(plan_, tile) : plan_.draw_weights(tile), tile);
  };
  const auto run_first = [&] { return run()[0]; };
  Tensors outputs = plan_.run_tail(
      rows.tail_inputs ? Tensors{rows.tail_inputs->get(
                             {rows.ids.storage_offset(), tile.n_rows, tile.first_sample,
                              tile.n_samples, tile.is_plain ? 1 : 0},
                             run_first)}
                       : run(),
      rows.part, tile);
  if (trims()) outputs = plan_.trimming->restore(std::move(outputs));
  for (at::Tensor& output : outputs) output = output.unflatten(0, {tile.n_rows, tile.n_samples});
  Tensors measured = outputs;
  if (const std::optional<double> blank = measure_.blank_output();
      blank && rows.padding.defined()) {
    const at::Tensor padding = plan_.parts.of(rows.padding, rows.part);
    for (at::Tensor& output : measured)
      output = output.masked_fill(along_tokens(padding, output, 2), *blank);
  }
  Tensors results;
  if (n_saved == 0 && plan_.fuses_statistics) {
    const Moments moments = measure_.moments(measured, rows.labels);
    results = {moments.values, moments.log_sum, {}};
  } else {
    const Features features = measure_.features(measured, rows.labels);
    const Moments moments = Moments::of(features.values, features.log_density);
    results = {moments.values, moments.log_sum, {}};
    if (n_saved > 0)
      results[2] =
          features.saved.defined() ? features.saved : features.values.narrow(2, 0, n_saved);
  }
  results.insert(results.end(), outputs.begin(), outputs.end());
  return results;
}

Moments Sampler::run_tile(const SharedRows& rows, const Order& order) {
  constexpr size_t kFirstOutput = 3;
  const int64_t n_saved = order.kept.defined() ? order.kept.size(2) : 0;
  const Shape tapped = order.is_plain ? Shape() : find_tapped(rows, order.samples);
  const auto measure = [&](const SharedRows& given, const at::Tensor& counter) {
    return measure_tile(
        given,
        {options_.device, rows.size(), order.samples.size(), order.samples.begin, options_.seed,
         given.ids, order.is_plain, options_.stratum, counter, rows.length, false, overflow_},
        n_saved);
  };
  Tensors results;
  if (rows.size() * order.samples.size() > options_.tiling.replayed_items) {
    results = measure(rows, {});
  } else {
    Tensors inputs{at::full({1}, order.samples.begin, rows.ids.options()), rows.ids, rows.labels,
                   rows.padding};
    inputs.insert(inputs.end(), rows.boundary.begin(), rows.boundary.end());
    results = replays_.run(
        {order.samples.size(), order.is_plain ? 1 : 0, n_saved, rows.length}, inputs,
        tapped.empty() ? kFirstOutput : SIZE_MAX, [&](const Tensors& held) {
          return measure({{held.begin() + 4, held.end()}, held[1], held[2], {}, {}, {}, held[3]},
                         held[0]);
        });
  }
  if (n_saved > 0) order.kept.view(results[2].sizes()).copy_(results[2]);
  for (const int64_t row : tapped) {
    Tensors& outputs = rows.tap->outputs[rows.slots[row].item<int64_t>()];
    outputs.clear();
    for (size_t i = kFirstOutput; i < results.size(); ++i)
      outputs.push_back(
          results[i].narrow(0, row, 1).select(1, rows.tap->sample - order.samples.begin).clone());
  }
  return {order.samples.size(), results[0], results[1]};
}

Moments Sampler::run_in_tiles(const SharedRows& rows, const Order& order) {
  const Range samples = order.samples;
  int64_t tile_rows = rows_in_tile(options_.tiling, samples.size());
  const int64_t n_row_pieces = ceil_div(rows.size(), tile_rows);
  // A GPU replays tiles of one size. The CPU would spend as long on a small rest as on many rows.
  if (options_.device.is_cpu() && n_row_pieces > 0) tile_rows = ceil_div(rows.size(), n_row_pieces);
  // Tiles start at the edge of a block of samples, where they have room for one.
  const bool aligns = options_.tiling.tile_samples >= kBlockSamples &&
                      options_.tiling.tile_samples < samples.size();
  const Range aligned{samples.begin - (aligns ? samples.begin % kBlockSamples : 0), samples.end};
  const Range tiles{0, ceil_div(aligned.size(), options_.tiling.tile_samples)};
  // With few rows, threads divide the samples too. So they do with weights, which each would draw.
  const int64_t n_parts = n_row_pieces >= 4 * n_workers() && !plan_.draws_weights()
                              ? 1
                              : std::min(tiles.size(), n_workers());
  std::vector<Moments> parts(n_row_pieces * n_parts);
  run_all(std::ssize(parts), [&](int64_t index) {
    const Range piece = Range{0, rows.size()}.piece(index / n_parts, tile_rows);
    SharedRows piece_rows = rows.take(piece);
    piece_rows.length = plan_.full_length();
    if (trims()) {
      // Fewer distinct lengths mean fewer kernels for the libraries to prepare.
      piece_rows.length =
          std::min(round_up(piece_rows.lengths.max().item<int64_t>(), 4), plan_.full_length());
      piece_rows.boundary = share_piece(
          plan_.trimming->trim(piece_rows.boundary, piece_rows.length), piece_rows.length);
    }
    const Range mine = tiles.share(index % n_parts, n_parts);
    for (int64_t tile = mine.begin; tile < mine.end; ++tile) {
      const Range drawn = aligned.piece(tile, options_.tiling.tile_samples).overlap(samples);
      const at::Tensor kept =
          order.kept.defined()
              ? take_rows(order.kept, piece).narrow(1, drawn.begin - samples.begin, drawn.size())
              : order.kept;
      parts[index].merge(run_tile(piece_rows, {drawn, order.is_plain, kept}));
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

Moments Sampler::run_by_length(const SharedRows& rows, const Order& order) {
  return within_memory(rows.size(), order.samples.size(), [&]() -> Moments {
    if (!trims()) return run_in_tiles(rows, order);
    // The longest go first, so that threads finish together.
    const at::Tensor positions = rows.lengths.argsort(/*stable=*/true, 0, /*descending=*/true);
    const Moments sorted = run_in_tiles(rows.pick(positions), order);
    const at::Tensor back = upload(positions.argsort(), options_.device);
    if (order.kept.defined()) order.kept.copy_(pick_rows(order.kept, back));
    return {sorted.n_samples, pick_rows(sorted.values, back), pick_rows(sorted.log_sum, back)};
  });
}

Moments Sampler::run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept) {
  return run_by_length(rows, {samples, false, kept});
}

Moments Sampler::run_plain(const SharedRows& rows, const at::Tensor& kept) {
  return run_by_length(rows, {{0, 1}, true, kept});
}

}  // namespace dropcast
