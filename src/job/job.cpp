#include "job/job.h"

#include "job/agreement.h"
#include "job/case_job.h"
#include "job/job_base.h"
#include "job/noise_fit.h"
#include "job/recorder.h"
#include "options/checks.h"
#include "options/option.h"

namespace dropcast {
namespace {

class RowJob final : public JobBase {
 public:
  using JobBase::JobBase;

 private:
  void analyse(MemberFiles files) override {
    compiler_ = std::make_unique<Compiler>(cluster_, settings_, grid_, files, *feed_, console_);
  }

  void open_recorder() override {
    recorder_ = std::make_unique<Recorder>(*folder_, *identity_, *model_, *feed_, resumed_from_,
                                           console_, can_be_resumed(), notes_.times);
    console_.say(recorder_->files().size_text());
  }

  Outcome sample_until_trusted() override {
    for (;;) {
      Outcome outcome = settings_.task.fits_noise ? fit_noise() : Outcome{true};
      if (outcome.is_complete) outcome = sample_sets();
      rounding_.merge(merge_over_ranks(world_, std::exchange(notes_.rounding, {})));
      if (outcome.mismatch.empty()) return outcome;
      // Rows that the audit has not seen may be wrong too.
      forget_earlier_run();
      notes_.audited = {};
      world_.on_root([&] { recorder_->start_again(); });
      rounding_.merge(model_->rounding);
      model_.reset();
      model_ = compiler_->step_back(outcome.mismatch);
    }
  }

  Outcome sample_sets() {
    const std::vector<Range> done = rows_among(feed_->sets, {0, resumed_from_});
    Outcome outcome{true};
    for (int64_t set = 0, first = 0; set < std::ssize(done) && outcome.is_complete; ++set) {
      const RowSource source =
          source_for(*model_, *feed_, set, {done[set].end, feed_->sets[set].n_rows});
      if (recorder_) recorder_->begin_set(*model_, source, first);
      outcome = evaluate(*model_, source, recorder_.get(), caller_.wants_to_stop, notes_);
      world_.on_root([&] { recorder_->finish_set(outcome); });
      first += outcome.end;
    }
    return outcome;
  }

  /// The calibration set runs once for this, and again with the others.
  Outcome fit_noise() {
    const SetInfo& set = feed_->sets.at(1);
    const auto fit =
        recorder_ ? std::make_unique<NoiseFit>(recorder_->store(), *model_, set) : nullptr;
    const Outcome outcome = evaluate(*model_, {*feed_, 1, {0, set.n_rows}, false, true}, fit.get(),
                                     caller_.wants_to_stop, notes_);
    if (!outcome.is_complete) return outcome;
    Json precision;
    world_.on_root([&] { precision = fit->precision(outcome.end); });
    model_ = compiler_->with_noise_precision(*model_, broadcast_json(world_, precision));
    return outcome;
  }

  int64_t finish_writing() override { return recorder_->n_done(); }
  void save() override { recorder_->save(); }

  Choice choose() override {
    const Stopwatch selection;
    Choice choice = choose_rows(cluster_, settings_, recorder_ ? &recorder_->store() : nullptr);
    times_.selection_s = selection.seconds();
    return choice;
  }

  StoredRows stored_rows() const override {
    const ResultFiles& files = recorder_->files();
    return {{recorder_->store(), "", files.stored_columns()},
            std::bind_front(&ResultFiles::keeps, &files),
            recorder_->n_done()};
  }

  std::unique_ptr<Recorder> recorder_;  ///< On rank 0.
};

}  // namespace

bool run_job(Cluster& cluster, const Settings& settings, const Caller& caller) {
  const c10::InferenceMode inference;
  const World& world = cluster.world();
  Settings settled = settings;
  world.on_root([&] { settled.cases.are_cases = takes_cases(settings); });
  settled.cases.are_cases = world.all().max(settled.cases.are_cases ? 1 : 0) == 1;
  if (!settled.cases.are_cases) return RowJob(cluster, settled, caller).run();
  world.together([&] { check_case_settings(settled); });
  return run_cases(cluster, settled, caller);
}

bool run_job(const World& world, Settings settings, const Caller& caller) {
  world.together([&] { check_settings(settings); });
  Json own = Json::parse(json_text(settings_json(settings, Option::Scope::kRanks)));
  own["members"] = models_of(settings).size();
  const Json first = broadcast_json(world, own);
  world.together([&] {
    if (own == first) return;
    refuse("this rank differs from rank 0 in its options: {}. Every rank must get the same",
           first_difference(first, own));
  });
  Cluster cluster(world, settings);
  return run_job(cluster, settings, caller);
}

std::string list_devices(const World& world, const Settings& settings) {
  world.together([&] { check_values(settings); });
  constexpr std::string_view kLine = "{:<6}{:<20} {:<12}{:<8}{:<14}{:<9}{}\n";
  std::string text =
      fmt::format(kLine, "rank", "host", "local_rank", "device", "bus_id", "threads", "gpu");
  int rank = 0;
  for (const Placement& place : place_ranks(world, settings)) {
    text += fmt::format(kLine, rank++, place.host, place.local_rank, place.device().str(),
                        place.gpu ? place.gpu->bus_id : "-", place.n_threads,
                        place.gpu ? place.gpu->name : "-");
  }
  return text;
}

}  // namespace dropcast
