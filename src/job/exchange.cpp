#include "job/exchange.h"

namespace dropcast {
namespace {

/// The all-gather's buffer, whatever the number of ranks.
constexpr int64_t kGatherBytes = 8 << 20;

Moments no_moments_like(const Moments& like) {
  return {0, at::zeros_like(like.values),
          like.log_sum.defined() ? at::full_like(like.log_sum, -INFINITY) : at::Tensor()};
}

}  // namespace

Exchange::Exchange(const CompiledModel& model, const RowSource& source, Sink* sink,
                   PhaseTimes& times)
    : model_(model),
      grid_(model.grid),
      source_(source),
      sink_(sink),
      times_(times),
      row_group_(grid_.row_group(model.world().rank())),
      n_slots_(grid_.most_members()),
      end_(source.rows.end),
      reader_(model, source, times, [this](int64_t step) { return rows_to_read(step); }) {}

Range Exchange::positions(int64_t step, int row_group) const {
  return grid_.batch({source_.rows.begin, end_}, model_.batch_rows(), step, row_group);
}

std::pair<int64_t, Range> Exchange::share_of(int rank, int64_t slot) const {
  const int64_t member = grid_.members(rank).begin + slot;
  return {member, grid_.samples(rank, member)};
}

int64_t Exchange::largest_share(int64_t slot) const {
  int64_t most = 0;
  for (int rank = 0; rank < grid_.group_size; ++rank)
    most = std::max(most, share_of(rank, slot).second.size());
  return most;
}

Range Exchange::rows_to_read(int64_t step) const {
  if (!source_.feed.dataset) return {};
  if (!source_.feed.is_on_rank_0_alone) return positions(step);
  return {positions(step).begin, positions(step, grid_.n_row_groups - 1).end};
}

Batch Exchange::read(int64_t step) {
  return rows_to_read(step).empty() ? Batch() : reader_.take(step);
}

// One number says both: by how many rows the batch is short, or more than it could be.
bool Exchange::agree_to_go_on(int64_t step, const Batch& read, bool wants_to_stop) {
  const int64_t n_short =
      read.row_ids.defined() ? rows_to_read(step).size() - read.row_ids.size(0) : 0;
  const int64_t most = model_.world().all().max(wants_to_stop ? INT64_MAX : n_short);
  if (most == INT64_MAX) return false;
  if (most > 0) end_ = positions(step, grid_.n_row_groups - 1).end - most;
  return step < n_steps();
}

Batch Exchange::deal(int64_t step, const Batch& read) const {
  const Group& all = model_.world().all();
  const auto rows_of = [&](int row_group) {
    return Batch::of(
        take_rows(read.tensors(), positions(step, row_group).from(positions(step, 0).begin)));
  };
  if (all.rank() != 0) {
    return source_.feed.examples.map([&](const at::Tensor& like) {
      return receive(all, 0, with_rows(positions(step).size(), like.sizes().slice(1)),
                     like.scalar_type());
    });
  }
  for (int other = 1; other < grid_.n_row_groups && !positions(step, other).empty(); ++other) {
    for (const at::Tensor& tensor : rows_of(other).tensors()) {
      if (tensor.defined()) send(all, grid_.leader(other), tensor);
    }
  }
  return rows_of(0);
}

Batch Exchange::broadcast(int64_t step, const Batch& read) {
  const int64_t n_rows = positions(step).size();
  if (n_rows == 0) return {};
  const auto timed = times_.measure(Phase::kBroadcast);
  const at::Device device = model_.cluster.device();
  const bool leads = model_.group.is_led_here();
  Batch source = leads ? read : source_.feed.examples;
  if (leads && source_.feed.is_on_rank_0_alone) source = deal(step, read);
  return source.map([&](const at::Tensor& rows) {
    at::Tensor tensor =
        leads ? upload(rows, device)
              : at::empty(with_rows(n_rows, rows.sizes().slice(1)), rows.options().device(device));
    model_.group.transport->broadcast(tensor);
    return tensor;
  });
}

Tensors Exchange::join_boundary(const Tensors& pieces) {
  const auto timed = times_.measure(Phase::kGather);
  return collect(pieces, [&](const at::Tensor& piece) {
    return model_.group.transport->all_gather(piece.contiguous())
        .flatten(0, 1)
        .contiguous(piece.suggest_memory_format());
  });
}

void Exchange::save_samples(const Round& round, const at::Tensor& kept) {
  const World& world = model_.world();
  if (!world.is_root() && kept.size(1) > 0) send(world.all(), 0, kept);
  for (int rank = 0; rank < world.size() && world.is_root(); ++rank) {
    const Range rows = positions(round.step, grid_.row_group(rank));
    const auto [member, share] = share_of(rank, round.slot);
    const Range samples = share.piece(round.index, round.length);
    if (rows.empty() || samples.empty()) continue;
    sink_->write_samples(
        rows, round.part, samples.from(-member * grid_.n_samples),
        rank == 0 ? kept.cpu()
                  : receive(world.all(), rank, {rows.size(), samples.size(), kept.size(2)},
                            kept.scalar_type()));
  }
}

std::vector<Moments> Exchange::all_gather(std::vector<Moments> own, int64_t unit) const {
  Transport& transport = *model_.group.transport;
  const int size = grid_.group_size;
  if (size == 1) return own;
  // The leader's members come first, so its slots become their totals.
  const bool leads = model_.group.is_led_here();
  while (std::ssize(own) < (leads ? grid_.n_members : n_slots_))
    own.push_back(no_moments_like(own[0]));
  const Range cells{0, own[0].values.numel() / 2};
  const int64_t length = ceil_div(kGatherBytes / 16, size);
  for (int64_t slot = 0; slot < n_slots_; ++slot) {
    const auto merge_each = [&](const auto& merge) {
      for (int rank = 1; rank < size && leads; ++rank) {
        const auto [member, samples] = share_of(rank, slot);
        if (samples.size() >= unit) merge(member, rank, samples.size() / unit);
      }
    };
    for (int64_t piece = 0; piece * length < cells.end; ++piece) {
      const auto piece_of = [&](const Moments& moments) {
        return take_rows(moments.values.view({-1, 2}), cells.piece(piece, length));
      };
      const at::Tensor all = transport.all_gather(piece_of(own[slot]));
      Shape n_before = collect(own, &Moments::n_samples);
      merge_each([&](int64_t member, int rank, int64_t n) {
        Moments total{n_before[member], piece_of(own[member]), {}};
        if (total.n_samples == 0) {
          total.values.copy_(all[rank]);
        } else {
          total.merge({n, all[rank], {}});
        }
        n_before[member] += n;
      });
    }
    const at::Tensor sums =
        own[0].log_sum.defined() ? transport.all_gather(own[slot].log_sum) : at::Tensor();
    merge_each([&](int64_t member, int rank, int64_t n) {
      own[member].n_samples += n;
      if (sums.defined()) own[member].log_sum = at::logaddexp(own[member].log_sum, sums[rank]);
    });
  }
  return own;
}

std::vector<Estimate> Exchange::gather_samples(std::vector<Share>& shares) const {
  // With all of a row's samples on one rank, as a tolerance needs, there is nothing to merge.
  if (grid_.group_size == 1)
    return collect(shares, [](const Share& share) { return share.tally.estimate(); });
  const StoppingRule& rule = model_.stopping();
  std::vector<Moments> samples;
  std::vector<Moments> blocks;
  for (Share& share : shares) {
    samples.push_back(share.tally.samples());
    blocks.push_back(share.tally.blocks());
    if (rule.tallies_blocks && blocks.back().n_samples == 0)
      blocks.back().values = at::zeros_like(samples[0].values);
  }
  samples = all_gather(std::move(samples), 1);
  if (rule.tallies_blocks) blocks = all_gather(std::move(blocks), rule.block);
  blocks.resize(samples.size());
  std::vector<Estimate> estimates;
  for (int member = 0; member < grid_.n_members && model_.group.is_led_here(); ++member) {
    estimates.push_back(Estimate::of(samples[member], blocks[member],
                                     Strata::of(rule.block, model_.facts[member].rates)));
  }
  return estimates;
}

std::vector<Estimate> Exchange::gather_plain(std::vector<Share>& shares) const {
  const Group& group = model_.group.ranks;
  const Features& like = model_.example_features;
  const int64_t n_rows = shares[0].rows.size();
  std::vector<Estimate> estimates;
  for (int member = 0; member < grid_.n_members && has_plain_pass(); ++member) {
    const auto last = static_cast<int>(grid_.holders(member).end - 1);
    Moments plain{1};
    if (group.rank() == last) plain = std::move(shares[member - model_.members[0].index].plain);
    const auto pass = [&](at::Tensor& part, at::IntArrayRef shape) {
      if (last > 0 && group.rank() == last) send(group, 0, part);
      if (last > 0 && group.rank() == 0)
        part = receive(group, last, shape, at::kDouble).to(model_.cluster.device());
    };
    pass(plain.values, {n_rows, like.values.size(2), 2});
    if (like.log_density.defined()) pass(plain.log_sum, {n_rows});
    if (group.rank() == 0) estimates.push_back(Estimate::of(plain));
  }
  return estimates;
}

void Exchange::gather(int64_t step, const Batch& batch, std::vector<Share>& shares) {
  const World& world = model_.world();
  const int64_t part = shares[0].rows.part;
  Arrays finished;
  {
    const auto timed = times_.measure(Phase::kGather);
    const Estimates estimates{gather_samples(shares), gather_plain(shares)};
    if (!model_.group.is_led_here()) return;
    check_finite(model_.settings, estimates, batch.row_ids);
    finished = make_arrays(model_, batch, part, estimates, source_.is_scored);
    for (Share& share : shares) share.tally.samples() = {};
    for (size_t i = 0; i < finished.size() && !world.is_root(); ++i)
      send(world.all(), 0, finished[i].rows);
  }
  if (!world.is_root()) return;
  sink_->write(positions(step), part, finished);
  for (int other = 1; other < grid_.n_row_groups && !positions(step, other).empty(); ++other) {
    Arrays arrays = finished;
    for (Array& array : arrays) {
      const auto timed = times_.measure(Phase::kGather);
      array.rows = receive(world.all(), grid_.leader(other),
                           with_rows(positions(step, other).size(), array.rows.sizes().slice(1)),
                           array.rows.scalar_type());
    }
    sink_->write(positions(step, other), part, std::move(arrays));
  }
  if (part + 1 == model_.parts().size()) sink_->end_step();
}

}  // namespace dropcast
