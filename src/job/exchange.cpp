#include "job/exchange.h"

namespace dropcast {
namespace {

/// The all-gather's buffer, whatever the number of ranks.
constexpr int64_t kGatherBytes = 8 << 20;

}  // namespace

Exchange::Exchange(const Setup& setup, Recorder* recorder, PhaseTimes& times)
    : setup_(setup),
      recorder_(recorder),
      times_(times),
      row_group_(setup.grid.row_group(setup.world.rank())),
      reader_(setup, times, [this](int64_t step) { return positions(step); }) {}

Range Exchange::positions(int64_t step, int row_group) const {
  return setup_.grid.batch(setup_.rows, setup_.sampling.tiling.batch_rows, step, row_group);
}

bool Exchange::vote(bool wants_to_stop) {
  return setup_.world.all().max(wants_to_stop ? 1 : 0) == 1;
}

Batch Exchange::read(int64_t step) {
  return setup_.is_leader() && !positions(step).empty() ? reader_.take(step) : setup_.examples;
}

Batch Exchange::broadcast(int64_t step, const Batch& source) {
  const int64_t n_rows = positions(step).size();
  if (n_rows == 0) return {};
  const auto timed = times_.measure(Phase::kBroadcast);
  return source.map([&](const at::Tensor& rows) {
    at::Tensor tensor = setup_.is_leader() ? upload(rows, setup_.device)
                                           : at::empty(with_rows(n_rows, rows.sizes().slice(1)),
                                                       rows.options().device(setup_.device));
    setup_.transport->broadcast(tensor);
    return tensor;
  });
}

Tensors Exchange::join_boundary(const Tensors& pieces) {
  const auto timed = times_.measure(Phase::kGather);
  return collect(pieces, [&](const at::Tensor& piece) {
    return setup_.transport->all_gather(piece.contiguous())
        .flatten(0, 1)
        .contiguous(piece.suggest_memory_format());
  });
}

void Exchange::save_samples(int64_t step, int64_t part, int64_t round, int64_t round_length,
                            const at::Tensor& kept) {
  const World& world = setup_.world;
  if (!world.is_root()) return send(world.all(), 0, kept);
  for (int rank = 0; rank < world.size(); ++rank) {
    const Range rows = positions(step, setup_.grid.row_group(rank));
    if (rows.empty()) break;
    const Range samples =
        setup_.grid.samples(rank, setup_.settings.samples).piece(round, round_length);
    recorder_->write_samples(
        rows, part, samples,
        rank == 0 ? kept.cpu()
                  : receive(world.all(), rank, {rows.size(), samples.size(), kept.size(2)},
                            kept.scalar_type()));
  }
}

void Exchange::all_gather(Moments& moments, int64_t unit) {
  const int size = setup_.group.size();
  const at::Tensor flat = moments.values.view({-1, 2});
  const int64_t length = ceil_div(kGatherBytes / 16, size);
  for (int64_t piece = 0; piece * length < flat.size(0); ++piece) {
    const at::Tensor mine = take_rows(flat, Range{0, flat.size(0)}.piece(piece, length));
    const at::Tensor all = setup_.transport->all_gather(mine);
    Moments total{moments.n_samples, mine, {}};
    for (int rank = 1; rank < size && setup_.is_leader(); ++rank) {
      total.merge(
          {setup_.grid.samples(rank, setup_.settings.samples).size() / unit, all[rank], {}});
    }
  }
  if (moments.log_sum.defined())
    moments.log_sum = setup_.transport->all_gather(moments.log_sum).logsumexp(0);
  moments.n_samples = setup_.settings.samples / unit;
}

void Exchange::pass_to_leader(Moments& plain, const Moments& like) const {
  const Group& group = setup_.group;
  const int last = group.size() - 1;
  for (at::Tensor Moments::* part : {&Moments::values, &Moments::log_sum}) {
    if (last == 0 || !(like.*part).defined()) continue;
    if (group.rank() == last) send(group, 0, plain.*part);
    if (group.rank() == 0)
      plain.*part = receive(group, last, (like.*part).sizes(), at::kDouble).to(setup_.device);
  }
  plain.n_samples = 1;
}

void Exchange::gather(int64_t step, const Batch& batch, Share& share) {
  const World& world = setup_.world;
  Arrays finished;
  {
    const auto timed = times_.measure(Phase::kGather);
    Moments& samples = share.tally.samples();
    // A tolerance needs all of a row's samples on one rank, so there is nothing to merge.
    if (!setup_.stopping.tolerance) all_gather(samples, 1);
    if (Moments& blocks = share.tally.blocks();
        setup_.stopping.tallies_blocks && !setup_.stopping.tolerance) {
      if (blocks.n_samples == 0) blocks.values = at::zeros_like(samples.values);
      all_gather(blocks, setup_.stopping.block);
    }
    if (setup_.scores_plain_pass()) pass_to_leader(share.plain, samples);
    if (!setup_.is_leader()) return;
    finished = finish_rows(setup_, batch, share.tally.estimate(), share.plain);
    samples = share.plain = {};
    for (size_t i = 0; i < finished.size() && !world.is_root(); ++i) {
      send(world.all(), 0, finished[i].rows);
    }
  }
  if (!world.is_root()) return;
  recorder_->write(positions(step), share.rows.part, finished);
  for (int other = 1; other < setup_.grid.n_row_groups && !positions(step, other).empty();
       ++other) {
    Arrays arrays = finished;
    for (Array& array : arrays) {
      const auto timed = times_.measure(Phase::kGather);
      array.rows = receive(world.all(), setup_.grid.leader(other),
                           with_rows(positions(step, other).size(), array.rows.sizes().slice(1)),
                           array.rows.scalar_type());
    }
    recorder_->write(positions(step, other), share.rows.part, std::move(arrays));
  }
  if (share.rows.part + 1 == setup_.plan.parts.size()) recorder_->end_step();
}

}  // namespace dropcast
