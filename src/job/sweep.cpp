#include "job/sweep.h"

#include "support/errors.h"

namespace dropcast {

/// One round on one rank. In a step, each team divides some windows and sends their outputs to its
/// first rank. That blends them, and each block's sums then go up a tree of those ranks to rank 0.
class Sweeper::Walk {
 public:
  Walk(Sweeper& sweeper, const SharedCase& one, const Round& round, const SumFile* before,
       const SumFile* after)
      : sweeper_(sweeper),
        world_(sweeper.model_.world()),
        case_(one),
        round_(round),
        before_(before),
        after_(after),
        blender_(one.windows, sweeper.model_.settings.cases.blend == "gaussian",
                 one.image.device()) {
    for (const Turn& turn : round) {
      if (std::ranges::count(turn.team, world_.rank()) > 0) turn_ = &turn;
      if (turn.team[0] != 0) tree_.push_back(turn.team[0]);
    }
    if (turn_ != nullptr)
      volumes_ = at::zeros({turn_->n_samples(), pixels().n_structures()}, at::kDouble);
  }

  bool has_fault() const { return !is_finite_ || !fault().empty(); }
  bool is_finite() const { return is_finite_; }
  std::string fault() const { return turn_ == nullptr ? "" : run().fault(); }

  void step(Range windows) {
    if (turn_ == nullptr) {
      for (int64_t index = windows.begin; index < windows.end && world_.is_root(); ++index)
        pass_up(index, {});
      return;
    }
    const std::vector<int>& team = turn_->team;
    const int64_t place = std::ranges::find(team, world_.rank()) - team.begin();
    const Range mine = windows.share(place, std::ssize(team));
    at::Tensor outputs = mine.empty() ? at::Tensor() : draw(mine);
    if (place > 0 && !mine.empty()) send(world_.all(), team[0], outputs);
    for (int64_t other = 0; place == 0 && other < std::ssize(team); ++other) {
      const Range theirs = windows.share(other, std::ssize(team));
      if (other > 0 && !theirs.empty()) {
        const auto timed = sweeper_.notes_.times.measure(Phase::kGather);
        outputs = receive(world_.all(), team[other],
                          with_rows(theirs.size(), outputs.sizes().slice(1)), at::kFloat)
                      .to(outputs.device());
      }
      for (int64_t index = theirs.begin; index < theirs.end; ++index)
        pass_up(index, blend(index, outputs[index - theirs.begin]));
    }
  }

  void gather_volumes(const at::Tensor& all) const {
    for (const Turn& turn : round_) {
      const int from = turn.team[0];
      if (turn.samples.empty()) continue;
      if (from != 0 && world_.rank() == from) send(world_.all(), 0, volumes_);
      if (!world_.is_root()) continue;
      const at::Tensor rows =
          take_rows(all, turn.samples.from(-turn.member * sweeper_.model_.grid.n_samples));
      rows.copy_(from == 0 ? volumes_ : receive(world_.all(), from, rows.sizes(), at::kDouble));
    }
  }

 private:
  const Pixels& pixels() const { return sweeper_.pixels_; }
  WindowRun& run() const {
    return sweeper_.runs_[turn_->member - sweeper_.model_.members[0].index];
  }

  at::Tensor draw(Range windows) const {
    const at::Tensor& like = sweeper_.example_;
    const Batch batch{{case_.windows.cut(case_.image, windows)
                           .view(with_rows(-1, like.sizes().slice(1)))
                           .to(like.scalar_type())},
                      case_.windows.row_ids(case_.key, windows).to(case_.image.device()),
                      {}};
    return run().draw(*turn_, batch, windows.from(-case_.first_position));
  }

  BlockSums blend(int64_t index, const at::Tensor& outputs) {
    const auto timed = sweeper_.notes_.times.measure(Phase::kCompute);
    const at::Tensor planes = outputs.unflatten(1, with_rows(-1, case_.windows.window_shape()));
    return BlockSums::of(blender_.add(index, planes), pixels(), case_.slab_axis, volumes_);
  }

  void pass_up(int64_t index, BlockSums sums) {
    const size_t place = std::ranges::find(tree_, world_.rank()) - tree_.begin();
    for (size_t distance = 1; distance < tree_.size(); distance *= 2) {
      const auto timed = sweeper_.notes_.times.measure(Phase::kGather);
      if ((place & distance) != 0) {
        for (const at::Tensor& part : {sums.values, sums.flags})
          send(world_.all(), tree_[place - distance], part);
        return;
      }
      if (place + distance >= tree_.size()) continue;
      const BlockSums theirs = BlockSums::for_box(case_.windows.block(index), pixels());
      for (const at::Tensor& part : {theirs.values, theirs.flags})
        world_.all().receive(tree_[place + distance], part.data_ptr(),
                             static_cast<int64_t>(part.nbytes()));
      sums.merge(theirs);
    }
    const auto timed = sweeper_.notes_.times.measure(Phase::kWriting);
    is_finite_ &= std::isfinite(sums.values.sum().item<double>());
    if (before_ != nullptr) sums.merge(before_->read(index));
    after_->write(index, sums);
  }

  Sweeper& sweeper_;
  const World& world_;
  const SharedCase& case_;
  const Round& round_;
  const SumFile* before_;
  const SumFile* after_;
  const Turn* turn_ = nullptr;
  std::vector<int> tree_ = {0};
  Blender blender_;
  at::Tensor volumes_;
  bool is_finite_ = true;
};

Sweeper::Sweeper(const CompiledModel& model, at::Tensor example, int64_t n_windows, Notes& notes)
    : model_(model),
      example_(std::move(example)),
      notes_(notes),
      pixels_(Classes(model.settings.task, *model.members[0].analysis, true)) {
  const Shape& output = model.members[0].analysis->outputs[0].row_shape;
  if (at::IntArrayRef(output).slice(1) != example_.sizes().slice(2)) {
    refuse("the model makes {} of a window of {}, and must keep its size", shape_text(output),
           shape_text(example_.sizes().slice(1)));
  }
  for (const Member& member : model.members)
    runs_.emplace_back(model, member, example_, n_windows, notes);
}

int64_t Sweeper::samples_at_once(const Windows& windows) const {
  constexpr int64_t kSmallBytes = 32 << 20;
  constexpr int64_t kMostHostBytes = int64_t{3} << 29;
  const int64_t gpu_bytes = least_gpu_bytes(model_.cluster.placements());
  const int64_t sample_bytes =
      4 * pixels_.n_outputs() *
      (windows.most_open_voxels() + c10::multiply_integers(windows.window_shape()));
  // One counter serves a block of samples, so fewer waste draws.
  const int64_t n_samples =
      gpu_bytes > 0 ? gpu_bytes / 4 / sample_bytes
                    : std::max(kSmallBytes / sample_bytes,
                               std::min<int64_t>(kMostHostBytes / sample_bytes, kBlockSamples));
  return n_samples < kBlockSamples ? std::max<int64_t>(n_samples, 1)
                                   : whole_units(n_samples, kBlockSamples);
}

int64_t Sweeper::windows_at_once(const Round& round) const {
  const std::vector<Placement>& placements = model_.cluster.placements();
  const int64_t n_samples = std::ranges::max(round, {}, &Turn::n_samples).n_samples();
  const int64_t window_bytes = 4 * n_samples * count_saved(model_.task());
  const int64_t gpu_bytes = least_gpu_bytes(placements);
  if (model_.settings.batch_size > 0) return model_.settings.batch_size;
  if (gpu_bytes > 0) return ceil_div(gpu_bytes / 256, window_bytes);
  // Each thread should have windows of its own, if they are small enough.
  const int64_t n_threads = std::ranges::min(placements, {}, &Placement::n_threads).n_threads;
  return window_bytes > 64 << 20 ? 1 : n_threads * ceil_div(2 << 20, window_bytes);
}

Outcome Sweeper::sweep(const SharedCase& one, const Round& round, const SumFile* before,
                       const SumFile* after, const at::Tensor& volumes,
                       const std::atomic<bool>& wants_to_stop) {
  const Group& all = model_.world().all();
  const Range windows{0, one.windows.size()};
  const int64_t length =
      windows_at_once(round) * std::ssize(std::ranges::max(round, {}, [](const Turn& turn) {
                                            return turn.team.size();
                                          }).team);
  try {
    Walk walk(*this, one, round, before, after);
    int64_t step = 0;
    for (; step * length < windows.end; ++step) {
      if (all.max(wants_to_stop || walk.has_fault() ? 1 : 0) == 1) break;
      walk.step(windows.piece(step, length));
    }
    Outcome outcome{step * length >= windows.end};
    if (all.max(walk.has_fault() ? 1 : 0) == 1) {
      outcome = {
          false, 0, first_nonempty(all, walk.fault()),
          first_nonempty(all, walk.is_finite() ? "" : "the model's output is NaN or infinite")};
    }
    if (outcome.is_complete) walk.gather_volumes(volumes);
    return outcome;
  } catch (const std::exception&) {
    model_.world().end_job();
  }
}

}  // namespace dropcast
