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

ArrayStore& open_checked(const Setup& setup, const ResultFiles& files) {
  setup.folder->check_free(files.names());
  ArrayStore& store = setup.folder->open_store();
  files.check_room();
  return store;
}

}  // namespace

Arrays make_arrays(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Estimate& plain) {
  const Task& task = setup.part_task();
  Arrays arrays = task.finish(estimate, batch);
  if (std::ranges::count(arrays, "standard_error", &Array::name) == 0) {
    arrays.push_back(
        {"standard_error", estimate.error.narrow(1, 0, task.n_judged()).amax(1).to(at::kFloat)});
  }
  if (setup.stopping.tolerance) arrays.push_back({"n_samples", estimate.n_samples.to(at::kLong)});
  arrays.push_back({"rows", batch.row_ids});
  if (batch.labels.defined()) arrays.push_back({"labels", batch.labels});
  for (const Array& array : plain.mean.defined() ? task.finish(plain, batch) : Arrays()) {
    if (std::ranges::count(task.scored_arrays(), array.name) > 0)
      arrays.push_back({kPlainPrefix + array.name, array.rows});
  }
  for (Array& array : arrays) array.rows = download(array.rows);
  Fence(setup.device).wait();
  return arrays;
}

Arrays finish_rows(const Setup& setup, const Batch& batch, const Estimate& estimate,
                   const Moments& plain) {
  check_finite(setup, estimate, batch.row_ids);
  const Estimate single = plain.values.defined() ? Estimate::of(plain) : Estimate();
  if (single.mean.defined()) check_finite(setup, single, batch.row_ids);
  return make_arrays(setup, batch, estimate, single);
}

Recorder::Recorder(const Setup& setup, PhaseTimes& times)
    : setup_(setup),
      times_(times),
      files_(setup),
      store_(open_checked(setup, files_)),
      progress_(setup.rows.end, setup.rows.begin, setup.settings.quiet),
      n_done_(setup.rows.begin),
      helpers_(setup.device.is_cpu() ? 0 : std::min(setup.placements[0].n_threads, 8) - 1) {}

void Recorder::enqueue(std::function<void()> job) {
  for (; pending_.size() > 1; pending_.pop_front()) pending_.front().get();
  pending_.push_back(writer_.submit([this, job = std::move(job)] {
    if (n_done_ < 0) return;  // An earlier write failed, so no later row may count as done.
    const auto timed = times_.measure(Phase::kWriting);
    try {
      setup_.folder->check_claim();
      job();
    } catch (const std::exception&) {
      n_done_ = -1;
      throw;
    }
  }));
}

void Recorder::write_array(const std::string& name, int64_t n_rows, int64_t first_row, Range tokens,
                           const at::Tensor& values) {
  Shape shape = with_rows(n_rows, values.sizes().slice(1));
  if (!tokens.empty()) shape[1] = setup_.plan.parts.n_tokens;
  store_.create(name, shape, values.scalar_type());
  if (tokens.empty()) return store_.write(name, first_row, values);
  for (int64_t row = 0; row < values.size(0); ++row) {
    store_.write_at(name, ((first_row + row) * shape[1] + tokens.begin) * values[0][0].numel(),
                    values[row]);
  }
}

// The columns of a row with tokens are means over them.
at::Tensor Recorder::add_part(const std::string& name, int64_t first_row, int64_t part,
                              const at::Tensor& values) {
  const Parts& parts = setup_.plan.parts;
  at::Tensor& held = so_far_[{name, first_row}];
  if (name.find(kColumnPrefix) != std::string::npos) {
    const at::Tensor share = values * parts.own_tokens(part).size() / parts.n_tokens;
    held = part == 0 ? share : held + share;
  } else {
    held = part == 0 ? values : at::maximum(held, values);
  }
  return part + 1 < parts.size() ? held : so_far_.extract({name, first_row}).mapped();
}

void Recorder::write_set(const SetSpan& span, Range rows, int64_t part, Arrays arrays) {
  // A thread's share must be worth waking it for.
  constexpr size_t kLeastHandedBytes = 1 << 18;
  const Parts& parts = setup_.plan.parts;
  for (auto& [name, values] : arrays) {
    if (parts.divides_rows() && is_by_token(name))
      values = values.slice(1, parts.own_tokens(part).begin - parts.first_token(part));
  }
  if (!files_.stored_columns().empty()) {
    for (const Column& column : columns_from(setup_.part_task(), arrays, span))
      arrays.push_back({kColumnPrefix + column.name, column.values});
  }
  std::vector<std::future<void>> writes;
  for (auto& [array, values] : arrays) {
    const std::string name = span.prefix + array;
    if (!files_.writes(name)) continue;
    const Range tokens = is_by_token(array) ? parts.own_tokens(part) : Range();
    if (parts.divides_rows() && tokens.empty()) values = add_part(name, rows.begin, part, values);
    const auto write = std::bind_front(&Recorder::write_array, this, name, span.positions.size(),
                                       rows.begin, tokens, values);
    if (values.nbytes() < kLeastHandedBytes) {
      write();
    } else {
      writes.push_back(helpers_.submit(write));
    }
  }
  for (std::future<void>& write : writes) write.get();
}

void Recorder::write(Range positions, int64_t part, Arrays arrays) {
  enqueue([this, positions, part, arrays = std::move(arrays)] {
    for (const SetSpan& span : setup_.dataset->spans()) {
      const Range own = positions.overlap(span.positions);
      if (own.empty()) continue;
      write_set(span, own.from(span.positions.begin), part,
                collect(arrays, [&](const Array& array) {
                  return Array{array.name, take_rows(array.rows, own.from(positions.begin))};
                }));
    }
    if (part + 1 < setup_.plan.parts.size()) return;
    n_done_ = positions.end;
    progress_.update(n_done_);
  });
}

void Recorder::write_samples(Range positions, int64_t part, Range samples,
                             const at::Tensor& values) {
  const auto timed = times_.measure(Phase::kWriting);
  setup_.folder->check_claim();
  const Parts& parts = setup_.plan.parts;
  const int64_t n_rows = setup_.dataset->main().n_rows();
  const Range rows = positions.overlap({0, n_rows});
  int64_t offset = 0;
  for (const auto& [name, shape] : setup_.task->samples()) {
    if (rows.empty()) return;
    const int64_t n_values = c10::multiply_integers(shape);
    store_.create(name, with_rows(setup_.settings.samples, with_rows(n_rows, shape)),
                  values.scalar_type());
    const at::Tensor by_sample = take_rows(values, {0, rows.size()})
                                     .slice(2, offset, offset + n_values)
                                     .transpose(0, 1)
                                     .contiguous();
    const int64_t n_at_once = parts.divides_rows() ? 1 : rows.size();
    const int64_t first_value = parts.divides_rows() ? parts.first_token(part) * shape.back() : 0;
    for (int64_t i = 0; i < samples.size(); ++i) {
      for (int64_t row = 0; row < rows.size(); row += n_at_once) {
        store_.write_at(name,
                        ((samples.begin + i) * n_rows + rows.begin + row) * n_values + first_value,
                        by_sample[i].narrow(0, row, n_at_once));
      }
    }
    offset += n_values;
  }
}

void Recorder::checkpoint() {
  const Json& identity = setup_.identity.get();
  setup_.folder->checkpoint({{"rows_done", n_done_},
                             {"mismatches", setup_.mismatches},
                             {"precision", setup_.precision.checkpoint()},
                             {"images_done", setup_.dataset->images_digest(n_done_)},
                             {"identity", identity}});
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
