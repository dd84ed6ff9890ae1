#include "job/job.h"

#include "job/settings.h"
#include "job/steps.h"
#include "job/summary.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void say(const Setup& setup, const std::string& text) {
  if (setup.world.is_root() && !setup.settings.quiet) fmt::print(stderr, "{}", text);
}

std::string opening_text(const Setup& setup) {
  std::string text = fmt::format(
      "dropcast: rows {}, samples {}, sites {}, on {} {} rank{} ({}), in {}\n", setup.rows.end,
      setup.settings.samples, std::ranges::count_if(setup.model.sites, &Site::is_on),
      setup.world.size(), setup.device.is_cpu() ? "CPU" : "GPU", setup.world.size() == 1 ? "" : "s",
      setup.transport->name(), setup.precision.name());
  if (!setup.transport_note.empty()) {
    text += fmt::format("dropcast: using MPI, since NCCL can't serve: {}\n", setup.transport_note);
  }
  if (!setup.model.runs_alone.empty()) {
    text += fmt::format(
        "dropcast: rows and samples run one at a time, since the graph does not show that {} keeps "
        "rows apart\n",
        setup.model.runs_alone);
  }
  for (const std::string& note : list_plain_paths(setup))
    text += fmt::format("dropcast: taking the plain path for {}\n", note);
  if (setup.rows.begin > 0)
    text += fmt::format("dropcast: resuming from row {}\n", setup.rows.begin);
  return text;
}

Rounding merge_over_ranks(const Group& ranks, const Rounding& own) {
  Rounding all;
  for (const std::string& text : ranks.all_gather(json_text(to_json(own))))
    all.merge(rounding_from(Json::parse(text)));
  return all;
}

}  // namespace

bool run_job(const World& world, const Settings& settings, const std::atomic<bool>& wants_to_stop) {
  const c10::InferenceMode inference;
  RunTimes times;
  const Stopwatch start_up;
  Setup setup(world, settings);
  if (setup.is_finished) {
    say(setup,
        fmt::format("dropcast: {} already holds the finished results\n", settings.out.string()));
    return true;
  }
  say(setup, opening_text(setup));
  std::optional<Recorder> recorder;
  world.together([&] {
    if (world.is_root()) recorder.emplace(setup, times.phases);
  });
  if (recorder) say(setup, fmt::format("dropcast: {}\n", recorder->files().size_text()));
  times.start_up_s = start_up.seconds();

  const Stopwatch steps;
  Outcome outcome = run_steps(setup, recorder ? &*recorder : nullptr, wants_to_stop, times.phases);
  while (!outcome.mismatch.empty()) {
    // Rows that the audit has not seen may be wrong too.
    world.together([&] {
      if (recorder) recorder->start_again();
    });
    setup.rounding.merge(merge_over_ranks(world.all(), outcome.rounding));
    setup.step_back(outcome.mismatch);
    outcome = run_steps(setup, recorder ? &*recorder : nullptr, wants_to_stop, times.phases);
  }
  world.together([&] {
    if (recorder) recorder->close();
  });
  world.together([&] {
    if (outcome.bad_image.empty()) return;
    refuse("{}. The rows before it are saved: mend it, and give --resume", outcome.bad_image);
  });
  times.steps_s = steps.seconds();
  if (!outcome.is_complete) {
    say(setup, "dropcast: stopped on request. Run it again with --resume to continue\n");
    return false;
  }
  setup.rounding.merge(merge_over_ranks(world.all(), outcome.rounding));
  const Json ranks = describe_ranks(setup, outcome, times.phases);
  world.together([&] {
    if (recorder) say(setup, closing_text(publish_results(setup, *recorder, ranks, times)));
  });
  return true;
}

std::string list_devices(const World& world, const Settings& settings) {
  world.together([&] { check_device_settings(settings); });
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
