#include "job/evaluate.h"

#include <deque>

#include "gpu/fence.h"
#include "job/exchange.h"
#include "job/lane.h"
#include "job/targets.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Saved samples travel in rounds of about this size.
constexpr int64_t kRoundBytes = 2 << 20;

int64_t agree_on_audits(const CompiledModel& model, const SetInfo& set) {
  int64_t steps_apart = INT64_MAX;
  for (const Member& member : model.members)
    steps_apart = std::min(steps_apart, schedule_member(model, member, set).steps_apart);
  return -model.world().all().max(-steps_apart);
}

/// This thread computes. A second one, the lane, makes all calls to the exchange and the audit in
/// the order given, so the next batch arrives and the last one leaves meanwhile.
class Steps {
 public:
  Steps(const CompiledModel& model, const RowSource& source, Sink* sink,
        const std::atomic<bool>& wants_to_stop, Notes& notes)
      : model_(model),
        source_(source),
        wants_to_stop_(wants_to_stop),
        times_(notes.times),
        device_(model.cluster.device()),
        steps_apart_(agree_on_audits(model, source.info())),
        exchange_(model, source, sink, notes.times),
        lane_(model.cluster, notes.times) {
    for (const Member& member : model.members)
      runs_.emplace_back(model, member, source, steps_apart_, notes);
  }

  Outcome run() {
    const double compute_s = times_.seconds(static_cast<size_t>(Phase::kCompute));
    std::future<Arrivals> arriving = broadcast(0);
    std::future<void> leaving = lane_.submit([] {});
    int64_t step = 0;
    for (Arrivals arrivals; !(arrivals = lane_.wait(arriving)).empty(); ++step) {
      arriving = broadcast(step + 1);
      std::vector<std::optional<SharedRows>> rows(runs_.size());
      for (int64_t part = 0; part < model_.parts().size(); ++part)
        leaving = take_part(step, part, arrivals, rows, leaving);
    }
    lane_.wait(leaving);
    leaving = lane_.submit([this] { check_held_rows(); });
    lane_.wait(leaving);
    // What this thread measured there is only the time to queue the work.
    if (!device_.is_cpu()) times_.set(Phase::kCompute, compute_s + gpu_s_);
    for (MemberRun& run : runs_) run.close();
    return {step == exchange_.n_steps() && mismatch_.empty(), exchange_.end(), mismatch_,
            first_nonempty(model_.world().all(), bad_row_)};
  }

 private:
  /// One for each of the rank's members, or none if the steps are to end.
  using Arrivals = std::vector<MemberRun::Arrival>;

  bool keeps_samples(int64_t step) const {
    return source_.keeps_samples || exchange_.positions(step, 0).begin < source_.n_traced;
  }

  /// Computes a part of the step's rows, and hands it to the lane once the last one has left.
  /// `rows` is kept from part to part.
  std::future<void> take_part(int64_t step, int64_t part, const Arrivals& arrivals,
                              std::vector<std::optional<SharedRows>>& rows,
                              std::future<void>& leaving) {
    std::vector<Share> shares;
    if (exchange_.positions(step).empty()) {
      lane_.wait(leaving);
      return lane_.submit([=, this]() mutable { audit(step, part, arrivals, shares); });
    }
    Fence begun(device_);
    if (arrivals[0].batch.targets.defined()) shares = compute_likelihoods(step, arrivals);
    for (size_t slot = shares.size(); slot < runs_.size(); ++slot) {
      for_member(model_.settings, runs_[slot].member().index,
                 [&] { shares.push_back(compute(step, part, slot, arrivals[slot], rows[slot])); });
    }
    // Rank 0 takes the samples of ranks that have more members than it.
    for (int64_t slot = std::ssize(runs_); keeps_samples(step) && slot < exchange_.n_slots();
         ++slot)
      sample_and_save(step, part, slot, nullptr);
    Fence ended(device_);
    lane_.wait(leaving);
    return lane_.hand_over([this, step, part, arrivals, shares = std::move(shares),
                            begun = std::move(begun), ended = std::move(ended)]() mutable {
      if (!device_.is_cpu()) gpu_s_ += begun.seconds_until(ended);
      audit(step, part, arrivals, shares);
      if (mismatch_.empty()) exchange_.gather(step, arrivals[0].batch, shares);
    });
  }

  /// A run can go on after an image is mended, and a caller that feeds rows keeps its ranks. So
  /// both stop in good order.
  Batch read(int64_t step) {
    try {
      return exchange_.read(step);
    } catch (const InputError& error) {
      if (!source_.feed.dataset->has_images() && !source_.feed.is_on_rank_0_alone) throw;
      bad_row_ = error.what();
      return {};
    }
  }

  std::future<Arrivals> broadcast(int64_t step) {
    return lane_.submit([this, step]() -> Arrivals {
      if (step == exchange_.n_steps() || !mismatch_.empty()) return {};
      const Batch source = read(step);
      if (!exchange_.agree_to_go_on(step, source, wants_to_stop_ || !bad_row_.empty())) return {};
      const Batch batch = exchange_.broadcast(step, source);
      Arrivals arrivals;
      for (MemberRun& run : runs_)
        arrivals.push_back(run.receive(step, exchange_.positions(step), batch));
      Fence(device_).wait();
      return arrivals;
    });
  }

  /// In the lane, and collective like the next one. It comes before the step's rows are written.
  /// A rank that has no rows in this step has no shares.
  void audit(int64_t step, int64_t part, const Arrivals& arrivals, std::vector<Share>& shares) {
    if (!is_float32(model_.precision.arithmetic()) && mismatch_.empty()) {
      std::string found;
      for (size_t slot = 0; slot < shares.size() && found.empty(); ++slot)
        found = runs_[slot].judge_rounding(exchange_.positions(step), arrivals[slot].batch,
                                           shares[slot]);
      mismatch_ = first_nonempty(model_.world().all(), found);
    }
    if (part + 1 < model_.parts().size()) return;
    for (size_t slot = 0; slot < runs_.size(); ++slot)
      runs_[slot].hold_audited_rows(arrivals[slot]);
    if (step % steps_apart_ == 0) check_held_rows();
  }

  void check_held_rows() {
    if (model_.settings.no_audit || !mismatch_.empty()) return;
    std::string found;
    for (MemberRun& run : runs_) {
      if (found.empty()) found = run.check_held_rows();
    }
    mismatch_ = first_nonempty(model_.world().all(), found);
  }

  SharedRows run_shared(MemberRun& run, const MemberRun::Arrival& arrival) {
    const Batch& batch = arrival.batch;
    const at::Tensor& slots = arrival.audited.slots;
    const auto compute = [&](const Tensors& inputs) {
      const auto timed = times_.measure(Phase::kCompute);
      return run.sampler().run_shared(inputs);
    };
    if (!run.member().sampling.tiling.divides_shared)
      return {compute(batch.inputs), batch.row_ids, batch.labels, arrival.lengths, slots};
    const Range all{0, batch.row_ids.size(0)};
    const int64_t length = ceil_div(all.end, model_.group.ranks.size());
    Range mine = all.piece(model_.group.ranks.rank(), length);
    if (mine.empty()) mine = {0, 1};
    auto joined =
        lane_.hand_over([this, pieces = pad_rows(compute(take_rows(batch.inputs, mine)), length)] {
          return exchange_.join_boundary(pieces);
        });
    return {take_rows(lane_.wait(joined), all), batch.row_ids, batch.labels, {}, slots};
  }

  Share compute(int64_t step, int64_t part, size_t slot, const MemberRun::Arrival& arrival,
                std::optional<SharedRows>& rows) {
    try {
      if (!rows) rows = run_shared(runs_[slot], arrival);
      if (!rows->tail_inputs && model_.parts().divides_rows())
        rows->tail_inputs = std::make_shared<TailInputs>();
      rows->padding = arrival.batch.padding;
      rows->part = part;
      rows->tap = part == arrival.audited.part ? arrival.audited.tap : nullptr;
      Share share = sample(step, slot, *rows);
      // Each member's boundary values would otherwise stay until the last has run.
      if (runs_.size() > 1) rows.reset();
      return share;
    } catch (const InputError&) {
      runs_[slot].find_failing_row(arrival);
      throw;
    }
  }

  /// Each rank has all members and samples of its rows.
  std::vector<Share> compute_likelihoods(int64_t step, const Arrivals& arrivals) {
    std::vector<SharedRows> rows;
    for (size_t slot = 0; slot < runs_.size(); ++slot) {
      rows.push_back(run_shared(runs_[slot], arrivals[slot]));
      rows.back().tap = arrivals[slot].audited.tap;
    }
    const auto timed = times_.measure(Phase::kCompute);
    const at::Tensor& targets = arrivals[0].batch.targets;
    const Tensors sampled = score_targets(runs_, rows, targets, false);
    const Tensors plain =
        exchange_.has_plain_pass() ? score_targets(runs_, rows, targets, true) : Tensors();
    std::vector<Share> shares;
    for (int64_t slot = 0; slot < std::ssize(runs_); ++slot) {
      shares.push_back({Tally(runs_[slot].sampler(), rows[slot], runs_[slot].member().stopping),
                        plain.empty() ? Moments() : Moments::of(plain[slot]), rows[slot]});
      shares.back().tally.take(sampled[slot]);
      if (!keeps_samples(step)) continue;
      auto saving = lane_.hand_over([=, this] {
        exchange_.save_samples({step, 0, slot, 0, sampled[slot].size(1)},
                               sampled[slot].narrow(2, 0, 1));
      });
      lane_.wait(saving);
    }
    return shares;
  }

  Share sample(int64_t step, size_t slot, const SharedRows& rows) {
    MemberRun& run = runs_[slot];
    const Member& member = run.member();
    Share share{Tally(run.sampler(), rows, member.stopping), {}, rows};
    if (keeps_samples(step))
      sample_and_save(step, rows.part, static_cast<int64_t>(slot), &share.tally);
    const auto timed = times_.measure(Phase::kCompute);
    if (!keeps_samples(step)) share.tally.draw(member.samples);
    // The last rank's share of the samples is the smallest.
    if (exchange_.has_plain_pass() &&
        model_.group.ranks.rank() + 1 == model_.grid.holders(member.index).end)
      share.plain = run.sampler().run_plain(rows);
    if (runs_.size() == 1) return share;
    share.tally.drop_boundary();
    share.rows.boundary.clear();
    return share;
  }

  /// `tally` is null on a rank without a member in that slot.
  void sample_and_save(int64_t step, int64_t part, int64_t slot, Tally* tally) {
    const int64_t n_values = count_saved(model_.part_task());
    const StoppingRule& rule = model_.stopping();
    // All ranks must have the same rounds, and only one member's tiles are the same on all.
    const int64_t tile_samples =
        model_.grid.n_members == 1 ? model_.members[0].sampling.tiling.tile_samples : kBlockSamples;
    const int64_t length = whole_units(kRoundBytes / 4 / n_values / model_.batch_rows(),
                                       rule.tolerance || rule.tallies_blocks
                                           ? rule.block
                                           : std::min<int64_t>(tile_samples, kBlockSamples));
    std::future<void> saving = lane_.submit([] {});
    for (int64_t round = 0; round * length < exchange_.largest_share(slot); ++round) {
      const Range samples =
          tally == nullptr ? Range() : model_.members[slot].samples.piece(round, length);
      const at::Tensor kept =
          at::empty({exchange_.positions(step).size(), samples.size(), n_values},
                    model_.example_features.values.options().device(device_));
      if (!samples.empty()) {
        const auto timed = times_.measure(Phase::kCompute);
        tally->draw(samples, kept);
      }
      lane_.wait(saving);
      saving = lane_.hand_over(
          [=, this] { exchange_.save_samples({step, part, slot, round, length}, kept); });
    }
    lane_.wait(saving);
  }

  const CompiledModel& model_;
  const RowSource& source_;
  const std::atomic<bool>& wants_to_stop_;
  PhaseTimes& times_;
  at::Device device_;
  int64_t steps_apart_;  ///< Between the audit's checks.
  std::deque<MemberRun> runs_;
  Exchange exchange_;
  // These three are the lane's.
  double gpu_s_ = 0;
  std::string mismatch_;
  std::string bad_row_;
  Lane lane_;
};

}  // namespace

Outcome evaluate(const CompiledModel& model, const RowSource& source, Sink* sink,
                 const std::atomic<bool>& wants_to_stop, Notes& notes) {
  if (source.rows.empty()) return {true, source.rows.end};
  // The steps outlive the handler: their lane may be waiting for other ranks when an error comes.
  Steps steps(model, source, sink, wants_to_stop, notes);
  try {
    return steps.run();
  } catch (const std::exception&) {
    model.world().end_job();
  }
}

}  // namespace dropcast
