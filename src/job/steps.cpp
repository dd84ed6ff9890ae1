#include "job/steps.h"

#include <c10/util/ScopeExit.h>

#include "job/exchange.h"
#include "support/fence.h"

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
        sampler_(setup.plan, std::bind_front(&Task::features, setup.task.get()), setup.tiling,
                 setup.device, setup.settings.seed),
        exchange_(setup, recorder, times),
        lane_(1, [&setup] { setup.use_device(); }) {}

  bool run() {
    std::future<std::optional<Batch>> arriving = broadcast(0);
    std::future<void> leaving = lane_.submit([] {});
    int64_t step = 0;
    for (; step < exchange_.n_steps(); ++step) {
      const std::optional<Batch> batch = wait(arriving);
      if (!batch) break;
      arriving = broadcast(step + 1);
      Share share;
      if (!exchange_.positions(step).empty()) share = sample(step, run_shared(*batch));
      wait(leaving);
      leaving = hand_over([this, step, batch, share = std::move(share)]() mutable {
        exchange_.gather(step, *batch, std::move(share));
      });
    }
    wait(leaving);
    return step == exchange_.n_steps();
  }

 private:
  template <typename Result>
  Result wait(std::future<Result>& future) {
    const auto timed = times_.measure(Phase::kWaiting);
    return future.get();
  }

  /// Runs `job` in the lane, after the device has done what this thread has asked of it so far.
  /// The job's tensors live until the lane's own work on the device is done too.
  template <typename Job>
  std::future<std::invoke_result_t<Job>> hand_over(Job job) {
    return lane_.submit([this, fence = Fence(setup_.device), job = std::move(job)]() mutable {
      fence.wait();
      const auto drain = c10::make_scope_exit([this] { Fence(setup_.device).wait(); });
      return job();
    });
  }

  /// Gives nothing if the job is to stop.
  std::future<std::optional<Batch>> broadcast(int64_t step) {
    return lane_.submit([this, step]() -> std::optional<Batch> {
      if (step == exchange_.n_steps() || exchange_.vote(wants_to_stop_)) return std::nullopt;
      return exchange_.broadcast(step);
    });
  }

  SharedRows run_shared(const Batch& batch) {
    const auto compute = [&](const Tensors& inputs) {
      const auto timed = times_.measure(Phase::kCompute);
      return sampler_.run_shared(inputs);
    };
    if (!setup_.tiling.divides_shared) return {compute(batch.inputs), batch.row_ids, batch.labels};
    const Range all{0, batch.row_ids.size(0)};
    const int64_t length = ceil_div(all.end, setup_.group.size());
    Range mine = all.piece(setup_.group.rank(), length);
    if (mine.empty()) mine = {0, 1};
    auto joined =
        hand_over([this, pieces = pad_rows(compute(take_rows(batch.inputs, mine)), length)] {
          return exchange_.join_boundary(pieces);
        });
    return {take_rows(wait(joined), all), batch.row_ids, batch.labels};
  }

  Share sample(int64_t step, const SharedRows& rows) {
    Share share{setup_.settings.save_samples ? sample_and_save(step, rows) : Moments(), {}, rows};
    const auto timed = times_.measure(Phase::kCompute);
    if (!setup_.settings.save_samples) share.samples = sampler_.run_sampled(rows, setup_.samples());
    // The last rank's share of the samples is the smallest.
    if (setup_.scores_plain_pass() && setup_.group.rank() == setup_.group.size() - 1) {
      share.plain = sampler_.run_plain(rows);
    }
    return share;
  }

  Moments sample_and_save(int64_t step, const SharedRows& rows) {
    int64_t n_values = 0;
    for (const auto& array : setup_.task->samples())
      n_values += c10::multiply_integers(array.second);
    const int64_t length =
        whole_units(kRoundBytes / 4 / n_values / setup_.tiling.batch_rows,
                    std::min<int64_t>(setup_.tiling.tile_samples, kBlockSamples));
    const int64_t n_rounds =
        ceil_div(setup_.grid.samples(0, setup_.settings.samples).size(), length);
    Moments moments;
    std::future<void> saving = lane_.submit([] {});
    for (int64_t round = 0; round < n_rounds; ++round) {
      const Range samples = setup_.samples().piece(round, length);
      const at::Tensor kept =
          at::empty({rows.size(), samples.size(), n_values},
                    setup_.example_features.values.options().device(setup_.device));
      if (!samples.empty()) {
        const auto timed = times_.measure(Phase::kCompute);
        moments.merge(sampler_.run_sampled(rows, samples, kept));
      }
      wait(saving);
      saving = hand_over([=, this] { exchange_.save_samples(step, round, length, kept); });
    }
    wait(saving);
    return moments;
  }

  const Setup& setup_;
  const std::atomic<bool>& wants_to_stop_;
  PhaseTimes& times_;
  Sampler sampler_;
  Exchange exchange_;
  Workers lane_;
};

}  // namespace

bool run_steps(const Setup& setup, Recorder* recorder, const std::atomic<bool>& wants_to_stop,
               PhaseTimes& times) {
  // The steps outlive the handler: their lane may be waiting for other ranks when an error comes.
  Steps steps(setup, recorder, wants_to_stop, times);
  bool is_complete = false;
  setup.world.or_end_job([&] { is_complete = steps.run(); });
  return is_complete;
}

}  // namespace dropcast
