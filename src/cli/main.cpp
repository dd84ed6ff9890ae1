#include <sys/auxv.h>
#include <unistd.h>

#include <csignal>

#include "cli/allocator.h"
#include "cli/command.h"
#include "cli/serve.h"
#include "job/job.h"
#include "results/compare.h"
#include "results/report.h"
#include "results/scaling.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::atomic<bool> wants_to_stop = false;

/// UCX, which LibTorch and MPI may load, spends half a second patching libc as it is loaded, unless
/// a variable says not to. One node has no use for that. This runs before any library's own
/// start-up, and the process must start again for the variable to last.
void restart_with_settings(int /*n_arguments*/, char** arguments, char** variables) {
  environ = variables;
  if (!tune_for_one_node()) return;
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  ::execv(reinterpret_cast<const char*>(::getauxval(AT_EXECFN)), arguments);
}

#ifndef __SANITIZE_THREAD__
[[gnu::used, gnu::section(".preinit_array")]] const auto kBeforeLibraries = &restart_with_settings;
#endif

void prepare_process() {
  struct sigaction on_request{};
  on_request.sa_handler = [](int /*signal*/) { wants_to_stop = true; };
  on_request.sa_flags = SA_RESTART;
  ::sigaction(SIGUSR1, &on_request, nullptr);
  // A limit on file size then shows as a failed write, and a closed log does not end the job.
  std::signal(SIGXFSZ, SIG_IGN);
  std::signal(SIGPIPE, SIG_IGN);
  use_compact_allocator();
}

/// Runs `work`. If it throws, the rank that `speaks` prints why.
int exit_code_of(bool speaks, const std::function<int()>& work) {
  try {
    return work();
  } catch (const std::exception&) {
    const Failure failure = Failure::current();
    if (speaks) failure.print();
    return failure.exit_code;
  }
}

int run_on_ranks(const std::vector<std::string>& arguments, double timeout_s) {
  const MpiSession mpi;
  // A server watches its ranks with each job's own timeout.
  const bool serves = arguments == std::vector<std::string>{"serve"};
  const World world(MPI_COMM_WORLD, serves ? 1e9 : timeout_s);
  // A failed launch makes every process rank 0. The others stay silent, and must not end the job
  // before the first has spoken.
  const int launch_code = exit_code_of(is_first_launched(), [&] {
    check_launch(world.size());
    return 0;
  });
  if (launch_code != 0) {
    if (!is_first_launched()) std::this_thread::sleep_for(std::chrono::seconds(2));
    return launch_code;
  }
  const int code = exit_code_of(world.is_root(), [&] {
    if (serves) {
      serve(world.all(), wants_to_stop);
      return 0;
    }
    Command command;
    world.together([&] { command = parse_command(arguments); });
    if (command.name == "run")
      return run_job(world, command.settings, {wants_to_stop}) ? 0 : kExitResumable;
    const std::string text = list_devices(world, command.settings);
    if (world.is_root()) fmt::print("{}", text);
    return 0;
  });
  // A launcher may end all ranks as soon as one exits non-zero, and would report its own signal.
  std::signal(SIGTERM, SIG_IGN);
  world.all().max(0);
  return code;
}

std::string run_alone(const Command& command) {
  if (!command.reply.empty()) return command.reply;
  if (command.name == "inspect") return inspect_model(command.settings, command.shows_graph);
  if (command.name == "report") return rebuild_report(command.operands.at(0));
  if (command.name == "compare")
    return compare_methods(command.operands, command.settings.out, command.settings.overwrite);
  return study_scaling(command.operands, command.settings.out, command.settings.overwrite);
}

int run_program(const std::vector<std::string>& arguments) {
  prepare_process();
  Command command;
  const int usage_code = exit_code_of(false, [&] {
    command = parse_command(arguments);
    return 0;
  });
  // Bad usage is found again once the ranks have met, so that one of them reports it. `serve`,
  // which is no command for users, goes the same way.
  if (usage_code != 0 ||
      (command.reply.empty() && (command.name == "run" || command.name == "devices"))) {
    return run_on_ranks(arguments, std::max(1.0, command.settings.timeout_s));
  }
  if (!is_first_launched()) return 0;
  fmt::print("{}", run_alone(command));
  return 0;
}

}  // namespace
}  // namespace dropcast

int main(int argc, char** argv) {
  return dropcast::exit_code_of(true,
                                [&] { return dropcast::run_program({argv + 1, argv + argc}); });
}
