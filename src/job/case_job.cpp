// A job on cases. Rank 0 reads and prepares each, and broadcasts it. The ranks then draw its
// samples in rounds, and rank 0 keeps their sums on disk.

#include "job/case_job.h"

#include "job/agreement.h"
#include "job/case_recorder.h"
#include "job/job_base.h"

namespace dropcast {
namespace {

class CaseJob final : public JobBase {
 public:
  using JobBase::JobBase;

 private:
  const Inputs& inputs() const { return feed_->dataset->main(); }
  int64_t n_cases() const { return feed_->sets[0].n_rows; }
  bool scores_plain_pass() const { return feed_->sets[0].has_labels && model_->has_plain_pass(); }

  void analyse(MemberFiles files) override {
    files_ = std::move(files);
    world_.on_root([&] { case_ = std::make_unique<Case>(Case::read(inputs(), 0, settings_)); });
    for_case([&] { analyse_for(share_shapes()); });
  }

  void open_recorder() override {
    recorder_ =
        std::make_unique<CaseRecorder>(*folder_, *identity_, settings_, inputs(), *case_,
                                       sweeper_->pixels(), resumed_from_, console_, notes_.times);
  }

  /// Collective, like `work`. A refusal then names the case in hand.
  void for_case(const std::function<void()>& work) const {
    try {
      work();
    } catch (const InputError& error) {
      refuse("the case {}: {}", world_.all().broadcast(case_ ? case_->name : ""), error.what());
    }
  }

  /// What all ranks must know of the case in hand.
  Json share_shapes() const {
    Json shapes;
    world_.on_root([&] {
      const InputSpec& spec = files_.begin()->second.file->inputs()[inputs().places()[0]];
      shapes = {{"image", case_->image.sizes().vec()},
                {"window", case_->window_for(spec, settings_.cases.window)},
                {"key", case_->key},
                {"slab_axis", case_->grid.slab_axis()}};
    });
    return broadcast_json(world_, shapes);
  }

  Windows windows_of(const Json& shapes) const {
    const Shape image = shapes["image"];
    return {{image.begin() + 1, image.end()}, as_volume(shapes["window"]), settings_.cases.overlap};
  }

  void analyse_for(const Json& shapes) {
    window_ = shapes["window"].get<Shape>();
    n_windows_ = windows_of(shapes).size() * n_cases();
    const Batch example =
        case_ ? case_->middle_window(window_, settings_.cases.overlap, inputs().first_dtype())
              : Batch();
    feed_->examples = Batch::of(broadcast_with_shapes(world_.all(), example.tensors()));
    compiler_ = std::make_unique<Compiler>(cluster_, settings_, grid_, files_, *feed_, console_);
  }

  void use(Compiler::Result model) override {
    sweeper_.reset();
    model_ = std::move(model);
    world_.together([&] {
      sweeper_ = std::make_unique<Sweeper>(*model_, feed_->examples.inputs[0], n_windows_, notes_);
    });
  }

  Outcome sample_until_trusted() override {
    for (int64_t first = resumed_from_;; first = 0) {
      Outcome outcome = sample_cases(first);
      sweeper_.reset();
      rounding_.merge(merge_over_ranks(world_, std::exchange(notes_.rounding, {})));
      if (outcome.mismatch.empty() && !is_distrusted_) return outcome;
      // Cases that the audit has not seen may be wrong too.
      forget_earlier_run();
      notes_.audited = {};
      progress_ = {};
      rounding_.merge(model_->rounding);
      // A fault that planning has found is gone from the model already.
      use(is_distrusted_ ? std::move(model_) : compiler_->step_back(outcome.mismatch));
      is_distrusted_ = false;
      world_.on_root([&] {
        recorder_->start_again();
        save();
      });
    }
  }

  Outcome sample_cases(int64_t first) {
    const auto read = [this](int64_t position) {
      const auto timed = notes_.times.measure(Phase::kReading);
      return std::make_unique<Case>(Case::read(inputs(), position, settings_));
    };
    Workers reader(world_.is_root() ? 1 : 0);
    std::future<std::unique_ptr<Case>> next;
    int64_t n_windows_before = 0;
    Outcome outcome{true};
    for (int64_t position = first; position < n_cases() && outcome.is_complete; ++position) {
      try {
        world_.on_root([&] {
          if (position > 0 || has_begun_) case_ = next.valid() ? next.get() : read(position);
          if (position + 1 < n_cases()) next = reader.submit(std::bind_front(read, position + 1));
        });
        has_begun_ = true;
        for_case([&] { outcome = sample_case(position, n_windows_before); });
      } catch (const InputError& error) {
        progress_ = {};
        return {false, position, "", error.what()};
      }
      if (!outcome.is_complete) break;
      world_.on_root([&] {
        recorder_->write(std::move(*case_), std::move(progress_.sums));
        case_.reset();
        progress_ = {};
        if (recorder_->is_time_to_save()) save();
      });
    }
    return outcome;
  }

  Outcome sample_case(int64_t position, int64_t& n_windows_before) {
    const Json shapes = share_shapes();
    if (shapes["window"] != window_) {
      analyse_for(shapes);
      use(compiler_->compile(model_->checkpoint(), position));
      is_distrusted_ = compiler_->has_stepped_back() && position > 0;
      if (is_distrusted_) return {};
    }
    world_.on_root([&] {
      case_->check_labels(sweeper_->pixels());
      recorder_->check_room(*case_, scores_plain_pass());
    });
    const SharedCase one{broadcast_image(shapes["image"]), shapes["key"], shapes["slab_axis"],
                         windows_of(shapes), n_windows_before};
    n_windows_before += one.windows.size();
    begin_case(one, position);
    Outcome outcome = draw_samples(one);
    if (outcome.is_complete && scores_plain_pass()) outcome = draw_plain_pass(one);
    if (outcome.mismatch.empty() && !outcome.bad_row.empty()) refuse("{}", outcome.bad_row);
    return outcome;
  }

  at::Tensor broadcast_image(const Shape& shape) {
    const auto timed = notes_.times.measure(Phase::kBroadcast);
    at::Tensor image =
        case_ ? case_->image.to(cluster_.device()) : at::empty(shape, cluster_.device());
    cluster_.row_group({1, world_.size()}).transport->broadcast(image);
    return image;
  }

  void begin_case(const SharedCase& one, int64_t position) {
    const int64_t n_samples = grid_.n_members * grid_.n_samples;
    progress_ = {std::vector<bool>(n_samples),
                 {{}, at::zeros({n_samples, sweeper_->pixels().n_structures()}, at::kDouble)}};
    if (position != resumed_from_ || !previous_.contains("case")) return;
    Json samples = Json::array();
    world_.on_root([&] {
      // A case that is not finished may have been mended since.
      Json now;
      identity_->add_to(now, position + 1);
      if (now["images_done"] != previous_["case"].at("images_done")) return;
      recorder_->resume(one, previous_["case"], progress_.sums);
      samples = previous_["case"]["samples"];
      console_.say(
          fmt::format("resuming the case {} after {} samples", case_->name, samples.size()));
    });
    for (const Json& sample : broadcast_json(world_, samples)) progress_.is_done.at(sample) = true;
  }

  /// `sums` gains the round, if that is complete. `stage` is as for `open_sums`.
  Outcome add_round(const SharedCase& one, const Round& round, std::shared_ptr<SumFile>& sums,
                    const std::string& stage) {
    std::shared_ptr<SumFile> after;
    world_.on_root([&] { after = recorder_->open_sums(one, stage); });
    Outcome outcome = sweeper_->sweep(one, round, sums.get(), after.get(), progress_.sums.volumes,
                                      caller_.wants_to_stop);
    if (outcome.is_complete) sums = after;
    return outcome;
  }

  Outcome draw_samples(const SharedCase& one) {
    constexpr double kLongRoundSeconds = 10;
    std::vector<bool>& is_done = progress_.is_done;
    for (const Round& round : plan_rounds(grid_, sweeper_->samples_at_once(one.windows), is_done)) {
      const Stopwatch watch;
      std::vector<bool> then = is_done;
      for (const Turn& turn : round)
        std::fill_n(then.begin() + turn.member * grid_.n_samples + turn.samples.begin,
                    turn.samples.size(), true);
      const auto n_then = std::count(then.begin(), then.end(), true);
      if (Outcome outcome = add_round(one, round, progress_.sums.sampled, std::to_string(n_then));
          !outcome.is_complete)
        return outcome;
      is_done = std::move(then);
      world_.on_root([&] {
        if (watch.seconds() > kLongRoundSeconds)
          console_.say(fmt::format("the case {}: {} of {} samples of {} windows", case_->name,
                                   n_then, is_done.size(), one.windows.size()));
        if (recorder_->is_time_to_save()) save();
      });
    }
    return {true};
  }

  Outcome draw_plain_pass(const SharedCase& one) {
    for (const Round& round : plan_plain_rounds(grid_)) {
      progress_.sums.n_plain += std::ssize(round);
      if (Outcome outcome = add_round(one, round, progress_.sums.plain,
                                      fmt::format("plain{}", progress_.sums.n_plain));
          !outcome.is_complete)
        return outcome;
    }
    return {true};
  }

  int64_t finish_writing() override {
    recorder_->flush();
    return recorder_->n_done();
  }

  void save() override {
    if (can_be_resumed()) recorder_->save(model_->checkpoint(), progress_);
  }

  StoredRows stored_rows() const override {
    return {{recorder_->store(), ""},
            std::bind_front(&CaseRecorder::keeps, recorder_.get()),
            n_cases()};
  }

  MemberFiles files_;       ///< Kept for windows of another shape.
  bool has_begun_ = false;  ///< Until then, the first case is in hand.
  // For windows of one shape, like the compiler and the model.
  Shape window_;
  int64_t n_windows_ = 0;
  std::unique_ptr<Sweeper> sweeper_;
  /// Planning for a new shape has found a fault, so the cases before it can't be trusted.
  bool is_distrusted_ = false;
  // On rank 0, but for `CaseProgress::is_done`.
  std::unique_ptr<CaseRecorder> recorder_;
  std::unique_ptr<Case> case_;
  CaseProgress progress_;
};

}  // namespace

bool run_cases(Cluster& cluster, const Settings& settings, const Caller& caller) {
  return CaseJob(cluster, settings, caller).run();
}

}  // namespace dropcast
