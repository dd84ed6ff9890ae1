#include "job/steps.h"

#include "gpu/fence.h"
#include "job/exchange.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Saved samples travel in rounds of about this size.
constexpr int64_t kRoundBytes = 2 << 20;

/// This thread computes. A second one, the lane, makes all calls to the exchange in the order
/// given, so the next batch arrives and the last one leaves meanwhile.
class Steps {
 public:
  Steps(const Setup& setup, Recorder* recorder, const std::atomic<bool>& wants_to_stop,
        PhaseTimes& times)
      : setup_(setup),
        wants_to_stop_(wants_to_stop),
        times_(times),
        sampler_(setup.plan, setup.part_task(), sampler_options()),
        exchange_(setup, recorder, times),
        auditor_(setup.make_auditor()),
        trail_(setup.audit_schedule()),
        gauged_(schedule_rounding(setup.model, setup.rows.end, setup.settings.samples,
                                  !setup.device.is_cpu())),
        lane_(1, [&setup] {
          setup.use_device();
          if (!setup.device.is_cpu()) use_transfer_stream();
        }) {}

  Outcome run() {
    std::future<std::optional<Arrival>> arriving = broadcast(0);
    std::future<void> leaving = lane_.submit([] {});
    int64_t step = 0;
    for (; step < exchange_.n_steps(); ++step) {
      const std::optional<Arrival> arrival = wait(arriving);
      if (!arrival) break;
      arriving = broadcast(step + 1);
      std::optional<SharedRows> rows;
      for (int64_t part = 0; part < setup_.plan.parts.size(); ++part)
        leaving = take_part(step, part, *arrival, rows, leaving);
    }
    wait(leaving);
    leaving = in_lane([this] { check_held_rows(); });
    wait(leaving);
    // What this thread measured there is only the time to queue the work.
    if (!setup_.device.is_cpu()) times_.set(Phase::kCompute, gpu_s_);
    return {step == exchange_.n_steps(),
            shrunk_,
            sampler_.n_replayed_tiles(),
            auditor_.totals(),
            rounding_,
            mismatch_,
            bad_image_};
  }

 private:
  struct Arrival {
    Batch batch;
    /// As in `SharedRows`. The lane waits for them, so that this thread need not.
    at::Tensor lengths;
    AuditTrail::Choice audited;
  };

  /// Computes a part of the step's rows, and hands it to the lane once the last one has left.
  /// `rows` is kept from part to part.
  std::future<void> take_part(int64_t step, int64_t part, const Arrival& arrival,
                              std::optional<SharedRows>& rows, std::future<void>& leaving) {
    if (exchange_.positions(step).empty()) {
      wait(leaving);
      return in_lane([this, step, part, arrival] { audit(step, part, arrival, nullptr); });
    }
    Fence begun(setup_.device);
    Share share = compute(step, part, arrival, rows);
    Fence ended(setup_.device);
    wait(leaving);
    return hand_over([this, step, part, arrival, share = std::move(share), begun = std::move(begun),
                      ended = std::move(ended)]() mutable {
      if (!setup_.device.is_cpu()) gpu_s_ += begun.seconds_until(ended);
      audit(step, part, arrival, &share);
      if (mismatch_.empty()) exchange_.gather(step, arrival.batch, share);
    });
  }

  SamplerOptions sampler_options() {
    SamplerOptions options = setup_.sampling;
    options.on_shrinking = [this](const Tiling& tiling) {
      shrunk_ = tiling;
      if (setup_.settings.quiet) return;
      fmt::print(stderr,
                 "dropcast: {} is out of memory, and goes on with the same masks in tiles of {} "
                 "rows x {} samples, and the shared part in {} rows\n",
                 setup_.world.name(setup_.world.rank()),
                 std::min(tiling.tile_rows, tiling.batch_rows), tiling.tile_samples,
                 std::min(tiling.shared_rows, tiling.batch_rows));
    };
    return options;
  }

  template <typename Result>
  Result wait(std::future<Result>& future) {
    const auto timed = times_.measure(Phase::kWaiting);
    return future.get();
  }

  /// An error in the lane ends the job there: its next call would not match the other ranks'.
  template <typename Job>
  std::future<std::invoke_result_t<Job>> in_lane(Job job) {
    return lane_.submit([this, job = std::move(job)]() mutable {
      try {
        return job();
      } catch (const std::exception&) {
        setup_.world.end_job();
      }
    });
  }

  /// Runs `job` in the lane, after the device has done what this thread has asked of it so far.
  /// The job's tensors live until the lane's own work on the device is done too.
  template <typename Job>
  std::future<std::invoke_result_t<Job>> hand_over(Job job) {
    return in_lane([this, fence = Fence(setup_.device), job = std::move(job)]() mutable {
      fence.wait();
      if constexpr (std::is_void_v<std::invoke_result_t<Job>>) {
        job();
        Fence(setup_.device).wait();
      } else {
        auto result = job();
        Fence(setup_.device).wait();
        return result;
      }
    });
  }

  /// A run can resume after an image is mended, so it stops in good order, and keeps its rows.
  Batch read(int64_t step) {
    try {
      return exchange_.read(step);
    } catch (const InputError& error) {
      if (!setup_.dataset->has_images() || (step == 0 && setup_.rows.begin == 0)) throw;
      bad_image_ = error.what();
      return {};
    }
  }

  /// Gives nothing if the job is to stop.
  std::future<std::optional<Arrival>> broadcast(int64_t step) {
    return in_lane([this, step]() -> std::optional<Arrival> {
      if (step == exchange_.n_steps() || !mismatch_.empty()) return std::nullopt;
      const Batch source = read(step);
      if (exchange_.vote(wants_to_stop_ || !bad_image_.empty())) return std::nullopt;
      Arrival arrival{exchange_.broadcast(step, source)};
      const Tensors& inputs = arrival.batch.inputs;
      if (setup_.sampling.tiling.trims && !inputs.empty())
        arrival.lengths = setup_.plan.trimming->lengths(inputs);
      if (!setup_.settings.no_audit && !inputs.empty()) {
        const auto timed = times_.measure(Phase::kAudit);
        arrival.audited = trail_.choose(step, exchange_.positions(step), inputs, arrival.lengths);
      }
      Fence(setup_.device).wait();
      return arrival;
    });
  }

  /// In the lane, and collective like the next one. It comes before the step's rows are written.
  /// `share` is null on a rank that has no rows in this step.
  void audit(int64_t step, int64_t part, const Arrival& arrival, Share* share) {
    if (!is_float32(setup_.plan.arithmetic) && mismatch_.empty()) {
      mismatch_ = first_nonempty(
          setup_.world.all(), share != nullptr ? judge_rounding(step, arrival.batch, *share) : "");
    }
    if (part + 1 < setup_.plan.parts.size()) return;
    {
      const auto timed = times_.measure(Phase::kAudit);
      trail_.hold(arrival.audited, arrival.batch.inputs, arrival.batch.row_ids);
    }
    if (trail_.schedule().is_due(step)) check_held_rows();
  }

  /// The ranks of a group take turns at the rows on which it is measured.
  std::string judge_rounding(int64_t step, const Batch& batch, Share& share) {
    const auto timed = times_.measure(Phase::kAudit);
    // Rounding can make a NaN without any overflow, as under a root.
    if (sampler_.has_overflowed() || (setup_.settings.precision == "auto" && !is_finite(share)))
      return setup_.precision.overflow();
    const Range positions = exchange_.positions(step);
    for (const int64_t position : gauged_.pick(positions)) {
      const bool is_done = position < setup_.examples.row_ids.numel() || share.rows.part > 0;
      if (is_done || position / gauged_.stride % setup_.group.size() != setup_.group.rank())
        continue;
      const Range row = Range{position, position + 1}.from(positions.begin);
      rounding_.merge(
          setup_.make_gauge().measure(take_rows(batch.inputs, row), take_rows(batch.row_ids, row)));
    }
    return setup_.precision.judge(rounding_);
  }

  bool is_finite(Share& share) const {
    const at::Tensor sampled =
        setup_.stopping.tolerance ? share.tally.estimate().mean : share.tally.samples().values;
    return std::ranges::all_of(std::array{sampled, share.plain.values}, [](const at::Tensor& x) {
      return !x.defined() || std::isfinite(x.sum().item<double>());
    });
  }

  void check_held_rows() {
    if (setup_.settings.no_audit || !mismatch_.empty()) return;
    std::string found;
    {
      const auto timed = times_.measure(Phase::kAudit);
      found = trail_.check(auditor_);
    }
    mismatch_ = first_nonempty(setup_.world.all(), found);
  }

  SharedRows run_shared(const Arrival& arrival) {
    const Batch& batch = arrival.batch;
    const at::Tensor& slots = arrival.audited.slots;
    const auto compute = [&](const Tensors& inputs) {
      const auto timed = times_.measure(Phase::kCompute);
      return sampler_.run_shared(inputs);
    };
    if (!setup_.sampling.tiling.divides_shared)
      return {compute(batch.inputs), batch.row_ids, batch.labels, arrival.lengths, slots};
    const Range all{0, batch.row_ids.size(0)};
    const int64_t length = ceil_div(all.end, setup_.group.size());
    Range mine = all.piece(setup_.group.rank(), length);
    if (mine.empty()) mine = {0, 1};
    auto joined =
        hand_over([this, pieces = pad_rows(compute(take_rows(batch.inputs, mine)), length)] {
          return exchange_.join_boundary(pieces);
        });
    return {take_rows(wait(joined), all), batch.row_ids, batch.labels, {}, slots};
  }

  /// If the model fails, this looks for a row on which it fails alone.
  Share compute(int64_t step, int64_t part, const Arrival& arrival,
                std::optional<SharedRows>& rows) {
    const Batch& batch = arrival.batch;
    try {
      if (!rows) rows = run_shared(arrival);
      if (!rows->tail_inputs && setup_.plan.parts.divides_rows())
        rows->tail_inputs = std::make_shared<TailInputs>();
      rows->part = part;
      rows->tap = part == arrival.audited.part ? arrival.audited.tap : nullptr;
      return sample(step, *rows);
    } catch (const InputError&) {
      for (int64_t row = 0; row < batch.row_ids.size(0) && setup_.device.is_cpu(); ++row) {
        const Batch one = Batch::of(take_rows(batch.tensors(), {row, row + 1}));
        try {
          sampler_.run_sampled({sampler_.run_shared(one.inputs), one.row_ids, one.labels,
                                take_rows(arrival.lengths, {row, row + 1})},
                               {0, 1});
        } catch (const InputError& error) {
          refuse("on row {}, {}", one.row_ids.item<int64_t>(), error.what());
        }
      }
      throw;
    }
  }

  Share sample(int64_t step, const SharedRows& rows) {
    Share share{Tally(sampler_, rows, setup_.stopping), {}, rows};
    if (setup_.saves_samples()) sample_and_save(step, rows.part, rows.size(), share.tally);
    const auto timed = times_.measure(Phase::kCompute);
    if (!setup_.saves_samples()) share.tally.draw(setup_.samples());
    // The last rank's share of the samples is the smallest.
    if (setup_.scores_plain_pass() && setup_.group.rank() == setup_.group.size() - 1)
      share.plain = sampler_.run_plain(rows);
    return share;
  }

  void sample_and_save(int64_t step, int64_t part, int64_t n_rows, Tally& tally) {
    const int64_t n_values = count_saved(setup_.part_task());
    const StoppingRule& rule = setup_.stopping;
    const Tiling& tiling = setup_.sampling.tiling;
    const int64_t length = whole_units(kRoundBytes / 4 / n_values / tiling.batch_rows,
                                       rule.tolerance || rule.tallies_blocks
                                           ? rule.block
                                           : std::min<int64_t>(tiling.tile_samples, kBlockSamples));
    const int64_t n_rounds =
        ceil_div(setup_.grid.samples(0, setup_.settings.samples).size(), length);
    std::future<void> saving = lane_.submit([] {});
    for (int64_t round = 0; round < n_rounds; ++round) {
      const Range samples = setup_.samples().piece(round, length);
      const at::Tensor kept =
          at::empty({n_rows, samples.size(), n_values},
                    setup_.example_features.values.options().device(setup_.device));
      if (!samples.empty()) {
        const auto timed = times_.measure(Phase::kCompute);
        tally.draw(samples, kept);
      }
      wait(saving);
      saving = hand_over([=, this] { exchange_.save_samples(step, part, round, length, kept); });
    }
    wait(saving);
  }

  const Setup& setup_;
  const std::atomic<bool>& wants_to_stop_;
  PhaseTimes& times_;
  std::optional<Tiling> shrunk_;
  double gpu_s_ = 0;
  Sampler sampler_;
  Exchange exchange_;
  // These six are the lane's.
  Auditor auditor_;
  AuditTrail trail_;
  AuditSchedule gauged_;
  Rounding rounding_;
  std::string mismatch_;
  std::string bad_image_;
  Workers lane_;
};

}  // namespace

Outcome run_steps(const Setup& setup, Recorder* recorder, const std::atomic<bool>& wants_to_stop,
                  PhaseTimes& times) {
  // The steps outlive the handler: their lane may be waiting for other ranks when an error comes.
  Steps steps(setup, recorder, wants_to_stop, times);
  try {
    return steps.run();
  } catch (const std::exception&) {
    setup.world.end_job();
  }
}

}  // namespace dropcast
