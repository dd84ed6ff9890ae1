#include "job/job.h"

#include "job/agreement.h"
#include "job/case_job.h"
#include "job/compiler.h"
#include "job/noise_fit.h"
#include "job/recorder.h"
#include "job/summary.h"
#include "options/checks.h"
#include "options/option.h"

namespace dropcast {
namespace {

Grid grid_for(const World& world, const Settings& settings) {
  const bool tallies_blocks =
      settings.sampler == "stratified" && settings.samples >= kLeastBlocks * settings.block_size;
  return Grid::of(world.size(), settings.samples, settings.split == "rows",
                  tallies_blocks ? settings.block_size : 1,
                  static_cast<int>(models_of(settings).size()));
}

/// One job on one rank. All of its calls are collective.
class Job {
 public:
  Job(Cluster& cluster, const Settings& settings, const Caller& caller)
      : cluster_(cluster),
        world_(cluster.world()),
        settings_(settings),
        caller_(caller),
        console_(caller.console) {
    console_.is_quiet = settings.quiet || !world_.is_root();
  }

  bool run() {
    const Stopwatch start_up;
    open();
    if (!find_start()) {
      console_.say(fmt::format("{} already holds the finished results", settings_.out.string()));
      return true;
    }
    times_.start_up_s = start_up.seconds();
    const Stopwatch steps;
    const Outcome outcome = sample_until_trusted();
    world_.on_root([&] {
      if (outcome.bad_row.empty() || recorder_->n_done() > 0) recorder_->save();
      if (outcome.bad_row.empty()) return;
      refuse("{}{}", outcome.bad_row,
             checkpoints() && recorder_->n_done() > 0
                 ? ". The rows before it are saved: mend it, and give --resume"
                 : "");
    });
    times_.steps_s = steps.seconds();
    if (outcome.is_complete) publish();
    if (!outcome.is_complete)
      console_.say("stopped on request. Run it again with --resume to continue");
    return outcome.is_complete;
  }

 private:
  bool checkpoints() const { return !caller_.is_scratch && count_rows(feed_->sets) != kOpenEnded; }

  void open() {
    const Grid grid = grid_for(world_, settings_);
    world_.together([&] {
      use_precision(settings_.precision, cluster_.placement().gpu);
      if (world_.is_root()) folder_ = std::make_unique<Folder>(settings_);
    });
    const MemberFiles files = open_members(cluster_, settings_, grid, caller_);
    feed_ = std::make_unique<Feed>(world_, cluster_.row_group(grid), settings_, caller_,
                                   files.begin()->second.file.get());
    compiler_ = std::make_unique<Compiler>(cluster_, settings_, grid, files, *feed_, console_);
    feed_->prepare(world_, settings_, compiler_->task());
  }

  /// Returns false if there is nothing left to do.
  bool find_start() {
    Json previous;
    world_.on_root([&] {
      if (settings_.resume && count_rows(feed_->sets) == kOpenEnded)
        refuse("an iterable without a length can't be resumed. Give a Dataset, or --overwrite");
      identity_ =
          std::make_unique<Identity>(settings_, *feed_, compiler_->facts(), caller_.is_scratch);
      previous = folder_->previous();
      if (!previous.is_null()) identity_->check_resumable(*folder_);
    });
    previous = broadcast_json(world_, previous);
    if (previous.contains("files")) return false;
    n_done_ = previous.is_null() ? 0 : previous.at("rows_done").get<int64_t>();
    model_ = compiler_->compile(previous, n_done_);
    if (compiler_->has_stepped_back()) n_done_ = 0;
    world_.on_root([&] {
      for (const std::string& line : opening_lines(*model_, count_rows(feed_->sets), n_done_))
        console_.say(line);
      recorder_ = std::make_unique<Recorder>(*folder_, *identity_, *model_, *feed_, n_done_,
                                             console_, checkpoints(), notes_.times);
      console_.say(recorder_->files().size_text());
    });
    return true;
  }

  Outcome sample_until_trusted() {
    for (;;) {
      Outcome outcome = settings_.task.fits_noise ? fit_noise() : Outcome{true};
      if (outcome.is_complete) outcome = sample_sets();
      rounding_.merge(merge_over_ranks(world_, std::exchange(notes_.rounding, {})));
      if (outcome.mismatch.empty()) return outcome;
      // Rows that the audit has not seen may be wrong too.
      n_done_ = 0;
      notes_.audited = {};
      world_.on_root([&] { recorder_->start_again(); });
      rounding_.merge(model_->rounding);
      model_.reset();
      model_ = compiler_->step_back(outcome.mismatch);
    }
  }

  Outcome sample_sets() {
    const std::vector<Range> done = rows_among(feed_->sets, {0, n_done_});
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

  void publish() {
    const Stopwatch selection;
    const Choice choice =
        choose_rows(cluster_, settings_, recorder_ ? &recorder_->store() : nullptr);
    times_.selection_s = selection.seconds();
    const Json ranks = describe_ranks(*model_, notes_);
    rounding_.merge(model_->rounding);
    world_.on_root([&] {
      const ResultFiles& files = recorder_->files();
      const StoredRows rows{{recorder_->store(), "", files.stored_columns()},
                            std::bind_front(&ResultFiles::keeps, &files),
                            recorder_->n_done()};
      publish_results(
          {*model_, *feed_, *identity_, rows, choice, ranks, rounding_, times_, n_done_}, *folder_,
          console_, caller_.is_scratch);
    });
  }

  Cluster& cluster_;
  const World& world_;
  const Settings& settings_;
  const Caller& caller_;
  Console console_;
  RunTimes times_;
  Notes notes_;
  Rounding rounding_;   ///< Of all ranks. It stays if it has ruled fp16 out.
  int64_t n_done_ = 0;  ///< By an earlier run, of all sets end to end.
  std::unique_ptr<Feed> feed_;
  std::unique_ptr<Compiler> compiler_;
  Compiler::Result model_;
  // On rank 0.
  std::unique_ptr<Folder> folder_;
  std::unique_ptr<Identity> identity_;
  std::unique_ptr<Recorder> recorder_;
};

}  // namespace

bool run_job(Cluster& cluster, const Settings& settings, const Caller& caller) {
  const c10::InferenceMode inference;
  const World& world = cluster.world();
  Settings settled = settings;
  world.on_root([&] { settled.cases.are_cases = takes_cases(settings); });
  settled.cases.are_cases = world.all().max(settled.cases.are_cases ? 1 : 0) == 1;
  if (!settled.cases.are_cases) return Job(cluster, settings, caller).run();
  world.together([&] { check_case_settings(settled); });
  return run_cases(cluster, settled, grid_for(world, settled), caller);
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
