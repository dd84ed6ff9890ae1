#include "job/job_base.h"

#include "job/agreement.h"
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

}  // namespace

JobBase::JobBase(Cluster& cluster, const Settings& settings, const Caller& caller)
    : cluster_(cluster),
      world_(cluster.world()),
      settings_(settings),
      caller_(caller),
      grid_(grid_for(world_, settings)),
      console_(caller.console) {
  console_.is_quiet = settings.quiet || !world_.is_root();
}

bool JobBase::run() {
  const Stopwatch start_up;
  open();
  if (!find_start()) {
    console_.say(fmt::format("{} already holds the finished results", settings_.out.string()));
    return true;
  }
  times_.start_up_s = start_up.seconds();
  const Stopwatch steps;
  const Outcome outcome = sample_until_trusted();
  end_steps(outcome.bad_row);
  times_.steps_s = steps.seconds();
  if (!outcome.is_complete) {
    console_.say("stopped on request. Run it again with --resume to continue");
    return false;
  }
  publish();
  return true;
}

bool JobBase::can_be_resumed() const {
  return !caller_.is_scratch && count_rows(feed_->sets) != kOpenEnded;
}

void JobBase::forget_earlier_run() {
  resumed_from_ = 0;
  previous_ = {};
}

void JobBase::open() {
  world_.together([&] {
    use_precision(settings_.precision, cluster_.placement().gpu);
    if (world_.is_root()) folder_ = std::make_unique<Folder>(settings_);
  });
  MemberFiles files = open_members(cluster_, settings_, grid_, caller_);
  feed_ = std::make_unique<Feed>(world_, cluster_.row_group(grid_), settings_, caller_,
                                 files.begin()->second.file.get());
  analyse(std::move(files));
  feed_->prepare(world_, settings_, compiler_->task());
}

bool JobBase::find_start() {
  const int64_t n_rows = count_rows(feed_->sets);
  world_.on_root([&] {
    if (settings_.resume && n_rows == kOpenEnded)
      refuse("an iterable without a length can't be resumed. Give a Dataset, or --overwrite");
    identity_ =
        std::make_unique<Identity>(settings_, *feed_, compiler_->facts(), caller_.is_scratch);
    previous_ = folder_->previous();
    if (!previous_.is_null()) identity_->check_resumable(*folder_);
  });
  previous_ = broadcast_json(world_, previous_);
  if (previous_.contains("files")) return false;
  if (!previous_.is_null()) resumed_from_ = previous_.at("rows_done").get<int64_t>();
  use(compiler_->compile(previous_, resumed_from_));
  if (compiler_->has_stepped_back()) forget_earlier_run();
  world_.on_root([&] {
    for (const std::string& line : opening_lines(*model_, n_rows, resumed_from_))
      console_.say(line);
    open_recorder();
  });
  return true;
}

void JobBase::end_steps(const std::string& bad_row) {
  world_.on_root([&] {
    const bool has_rows_to_save = finish_writing() > 0 && can_be_resumed();
    if (bad_row.empty() || has_rows_to_save) save();
    if (bad_row.empty()) return;
    if (!has_rows_to_save) refuse("{}", bad_row);
    refuse("{}. The {} before it are saved: mend it, and give --resume", bad_row,
           settings_.cases.are_cases ? "cases" : "rows");
  });
}

void JobBase::publish() {
  const Choice choice = choose();
  const Json ranks = describe_ranks(*model_, notes_);
  rounding_.merge(model_->rounding);
  world_.on_root([&] {
    const StoredRows rows = stored_rows();
    publish_results(
        {*model_, *feed_, *identity_, rows, choice, ranks, rounding_, times_, resumed_from_},
        *folder_, console_, caller_.is_scratch);
  });
}

}  // namespace dropcast
