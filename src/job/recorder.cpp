#include "job/recorder.h"

#include "gpu/fence.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void check_finite(const Setup& setup, const Estimate& estimate, const at::Tensor& row_ids) {
  const at::Tensor totals = estimate.mean.sum(1) + estimate.variance.sum(1);
  const int64_t bad = first_flagged_row(~totals.isfinite());
  if (bad < 0) return;
  refuse("the model's output for row {} is NaN or infinite{}", row_ids[bad].item<int64_t>(),
         setup.settings.task.output_kind.starts_with("mean-") ? ", or its variance is not above 0"
                                                              : "");
}

/// Whether the array means something only where there are labels.
bool needs_labels(const std::string& name) {
  return name.starts_with("label") || name == "log_likelihood" || name.starts_with(kPlainPrefix);
}

}  // namespace

Arrays finish_rows(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Moments& plain) {
  check_finite(setup, estimate, batch.row_ids);
  Arrays arrays = setup.task->finish(estimate, batch);
  if (std::ranges::count(arrays, "standard_error", &Array::name) == 0) {
    arrays.push_back({"standard_error",
                      estimate.error.narrow(1, 0, setup.task->n_judged()).amax(1).to(at::kFloat)});
  }
  if (setup.stopping.tolerance) arrays.push_back({"n_samples", estimate.n_samples.to(at::kLong)});
  arrays.push_back({"rows", batch.row_ids});
  if (batch.labels.defined()) arrays.push_back({"labels", batch.labels});
  if (plain.values.defined()) {
    const Estimate single = Estimate::of(plain);
    check_finite(setup, single, batch.row_ids);
    for (const Array& array : setup.task->finish(single, batch)) {
      if (std::ranges::count(setup.task->scored_arrays(), array.name) == 0) continue;
      arrays.push_back({kPlainPrefix + array.name, array.rows});
    }
  }
  for (Array& array : arrays) array.rows = download(array.rows);
  Fence(setup.device).wait();
  return arrays;
}

Recorder::Recorder(const Setup& setup, PhaseTimes& times)
    : setup_(setup),
      times_(times),
      store_(setup.folder->open_store()),
      progress_(setup.rows.end, setup.rows.begin, setup.settings.quiet),
      n_done_(setup.rows.begin),
      helpers_(setup.device.is_cpu() ? 0 : std::min(setup.placements[0].n_threads, 8) - 1) {}

void Recorder::enqueue(std::function<void()> job) {
  for (; pending_.size() > 1; pending_.pop_front()) pending_.front().get();
  pending_.push_back(writer_.submit([this, job = std::move(job)] {
    if (n_done_ < 0) return;  // An earlier write failed, so no later row may count as done.
    const auto timed = times_.measure(Phase::kWriting);
    try {
      job();
    } catch (const std::exception&) {
      n_done_ = -1;
      throw;
    }
  }));
}

void Recorder::write_set(const SetSpan& span, Range positions, const Arrays& arrays) {
  // A thread's share must be worth waking it for.
  constexpr size_t kLeastHandedBytes = 1 << 18;
  const Range part = positions.overlap(span.positions);
  std::vector<std::future<void>> writes;
  for (const auto& [name, rows] : arrays) {
    if (part.empty() || (needs_labels(name) && !span.has_labels)) continue;
    if (name.starts_with(kPlainPrefix) && !span.prefix.empty()) continue;
    store_.create(span.prefix + name, with_rows(span.positions.size(), rows.sizes().slice(1)),
                  rows.scalar_type());
    const auto write = [this, file = span.prefix + name, first = part.begin - span.positions.begin,
                        own = take_rows(rows, part.from(positions.begin))] {
      store_.write(file, first, own);
    };
    if (rows.nbytes() < kLeastHandedBytes) {
      write();
    } else {
      writes.push_back(helpers_.submit(write));
    }
  }
  for (std::future<void>& write : writes) write.get();
}

void Recorder::write(Range positions, Arrays arrays) {
  enqueue([this, positions, arrays = std::move(arrays)] {
    for (const SetSpan& span : setup_.dataset->spans()) write_set(span, positions, arrays);
    if (positions.begin == setup_.rows.begin) setup_.folder->check_new_files();
    n_done_ = positions.end;
    progress_.update(n_done_);
  });
}

void Recorder::write_samples(Range positions, Range samples, const at::Tensor& values) {
  const auto timed = times_.measure(Phase::kWriting);
  const int64_t n_rows = setup_.dataset->main().n_rows();
  const Range rows = positions.overlap({0, n_rows});
  int64_t offset = 0;
  for (const auto& [name, shape] : setup_.task->samples()) {
    if (rows.empty()) return;
    const int64_t n_values = c10::multiply_integers(shape);
    store_.create(name, with_rows(setup_.settings.samples, with_rows(n_rows, shape)),
                  values.scalar_type());
    const at::Tensor by_sample = take_rows(values, {0, rows.size()})
                                     .narrow(2, offset, n_values)
                                     .transpose(0, 1)
                                     .contiguous();
    for (int64_t i = 0; i < samples.size(); ++i) {
      store_.write_at(name, ((samples.begin + i) * n_rows + rows.begin) * n_values, by_sample[i]);
    }
    offset += n_values;
  }
}

void Recorder::checkpoint() {
  setup_.folder->checkpoint(setup_.identity.get(), n_done_, setup_.mismatches,
                            setup_.precision.checkpoint());
  since_checkpoint_ = {};
}

void Recorder::end_step() {
  enqueue([this] {
    // Hashing may find the input damaged, which should not wait for a checkpoint.
    if (setup_.identity.wait_for(std::chrono::seconds(0)) == std::future_status::ready)
      setup_.identity.get();
    if (since_checkpoint_.seconds() >= setup_.settings.checkpoint_every_s) checkpoint();
  });
}

void Recorder::start_again() {
  enqueue([this] {
    n_done_ = 0;
    progress_ = {setup_.rows.end, 0, setup_.settings.quiet};
  });
  close();
}

void Recorder::close() {
  enqueue([this] { checkpoint(); });
  for (; !pending_.empty(); pending_.pop_front()) pending_.front().get();
}

}  // namespace dropcast
