#include "job/recorder.h"

namespace dropcast {
namespace {

ArrayStore& open_checked(Folder& folder, const ResultFiles& files) {
  folder.check_free(files.names());
  ArrayStore& store = folder.open_store();
  files.check_room();
  return store;
}

}  // namespace

Recorder::Recorder(Folder& folder, const Identity& identity, const CompiledModel& model,
                   const Feed& feed, int64_t n_done, const Console& console, bool checkpoints,
                   PhaseTimes& times)
    : folder_(folder),
      identity_(identity),
      console_(console),
      times_(times),
      checkpoints_(checkpoints),
      n_rows_(count_rows(feed.sets)),
      files_(model, feed, n_done),
      store_(open_checked(folder, files_)),
      progress_(console, n_rows_, n_done),
      n_done_(n_done),
      helpers_(model.cluster.device().is_cpu()
                   ? 0
                   : std::min(model.cluster.placement().n_threads, 8) - 1) {
  begin_set(model, source_for(model, feed, 0, {}), 0);
}

void Recorder::begin_set(const CompiledModel& model, const RowSource& source,
                         int64_t first_position) {
  model_ = &model;
  set_ = source.info();
  keeps_samples_ = source.keeps_samples;
  // A run that was begun without them can't have them all.
  n_traced_ = source.rows.begin == 0 || store_.has(kTracedSamples) ? source.n_traced : 0;
  first_position_ = first_position;
  state_ = model.checkpoint();
}

void Recorder::enqueue(std::function<void()> job) {
  for (; pending_.size() > 1; pending_.pop_front()) pending_.front().get();
  pending_.push_back(writer_.submit([this, job = std::move(job)] {
    if (n_done_ < 0) return;  // An earlier write failed, so no later row may count as done.
    const auto timed = times_.measure(Phase::kWriting);
    try {
      folder_.check_claim();
      job();
    } catch (const std::exception&) {
      n_done_ = -1;
      throw;
    }
  }));
}

void Recorder::write_array(const std::string& name, int64_t first_row, Range tokens,
                           const at::Tensor& values) {
  Shape shape = with_rows(set_.n_rows, values.sizes().slice(1));
  if (!tokens.empty()) shape[1] = model_->parts().n_tokens;
  store_.create(name, shape, values.scalar_type());
  if (tokens.empty()) return store_.write(name, first_row, values);
  for (int64_t row = 0; row < values.size(0); ++row) {
    store_.write_at(name, ((first_row + row) * shape[1] + tokens.begin) * values[0][0].numel(),
                    values[row]);
  }
}

// The columns of a row with tokens are means over those that count.
at::Tensor Recorder::add_part(const std::string& name, int64_t first_row, int64_t part,
                              const at::Tensor& values, const at::Tensor& n_counted) {
  const Parts& parts = model_->parts();
  at::Tensor& held = so_far_[{name, first_row}];
  at::Tensor result;
  if (name.find(kColumnPrefix) != std::string::npos) {
    const at::Tensor sums = at::stack({values * n_counted, n_counted});
    held = part == 0 ? sums : held + sums;
    result = (held[0] / held[1].clamp_min(1)).to(values.scalar_type());
  } else {
    held = part == 0 ? values : at::maximum(held, values);
    result = held;
  }
  if (part + 1 == parts.size()) so_far_.erase({name, first_row});
  return result;
}

void Recorder::write_rows(Range rows, int64_t part, Arrays arrays) {
  // A thread's share must be worth waking it for.
  constexpr size_t kLeastHandedBytes = 1 << 18;
  const Parts& parts = model_->parts();
  at::Tensor n_counted = at::full({rows.size()}, parts.own_tokens(part).size(), at::kDouble);
  for (auto& [name, values] : arrays) {
    if (!parts.divides_rows() || !is_by_token(name)) continue;
    values = values.slice(1, parts.own_tokens(part).begin - parts.first_token(part));
    if (name == "padding") n_counted -= values.sum(1);
  }
  if (!files_.stored_columns().empty()) {
    for (const Column& column : columns_from(model_->part_task(), arrays, set_))
      arrays.push_back({kColumnPrefix + column.name, column.values});
  }
  std::vector<std::future<void>> writes;
  for (auto& [array, values] : arrays) {
    const std::string name = set_.prefix + array;
    if (!files_.writes(name)) continue;
    const Range tokens = is_by_token(array) ? parts.own_tokens(part) : Range();
    if (parts.divides_rows() && tokens.empty())
      values = add_part(name, rows.begin, part, values, n_counted);
    const auto write =
        std::bind_front(&Recorder::write_array, this, name, rows.begin, tokens, values);
    if (values.nbytes() < kLeastHandedBytes) {
      write();
    } else {
      writes.push_back(helpers_.submit(write));
    }
  }
  for (std::future<void>& write : writes) write.get();
}

void Recorder::write(Range rows, int64_t part, Arrays arrays) {
  enqueue([this, rows, part, arrays = std::move(arrays)] {
    write_rows(rows, part, arrays);
    if (part + 1 < model_->parts().size()) return;
    n_done_ = first_position_ + rows.end;
    progress_.update(n_done_);
  });
}

void Recorder::write_samples(Range rows, int64_t part, Range samples, const at::Tensor& values) {
  const auto timed = times_.measure(Phase::kWriting);
  folder_.check_claim();
  if (keeps_samples_) SampleFiles(store_, *model_, set_).write(rows, part, samples, values);
  const Range traced = rows.overlap({0, n_traced_});
  if (traced.empty()) return;
  const int64_t n_values = values.size(2);
  store_.create(kTracedSamples,
                {model_->grid.n_members * model_->grid.n_samples, n_traced_, n_values},
                values.scalar_type());
  const at::Tensor by_sample = take_rows(values, {0, traced.size()}).transpose(0, 1).contiguous();
  if (traced.size() == n_traced_) return store_.write(kTracedSamples, samples.begin, by_sample);
  for (int64_t i = 0; i < samples.size(); ++i)
    store_.write_at(kTracedSamples, ((samples.begin + i) * n_traced_ + traced.begin) * n_values,
                    by_sample[i]);
}

void Recorder::end_step() {
  enqueue([this] {
    // Hashing may find the input damaged, which should not wait for a checkpoint.
    if (identity_.is_ready()) identity_.json();
    if (since_checkpoint_.seconds() >= model_->settings.checkpoint_every_s) save();
  });
}

void Recorder::finish_set(const Outcome& outcome) {
  for (; !pending_.empty(); pending_.pop_front()) pending_.front().get();
  if (!outcome.is_complete || n_done_ == n_rows_ || n_rows_ == kOpenEnded) progress_.close();
  if (!outcome.is_complete || !set_.is_open_ended()) return;
  store_.close_ends(outcome.end);
  SampleFiles(store_, *model_, set_).close();
}

void Recorder::start_again() {
  n_done_ = 0;
  so_far_.clear();
  progress_ = {console_, n_rows_, 0};
  // An iterable may give another number of rows the next time.
  if (n_rows_ == kOpenEnded) store_.clear();
  save();
}

void Recorder::save() {
  if (!checkpoints_) return;
  Json record = {{"rows_done", n_done_}};
  record.update(state_);
  identity_.add_to(record, n_done_);
  folder_.checkpoint(record);
  since_checkpoint_ = {};
}

}  // namespace dropcast
