#include "cluster/world.h"

#include <unistd.h>

#include <algorithm>
#include <array>

#include "support/environment.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::string host_name() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

bool has_launcher() {
  return environment_number("PMIX_RANK") || environment_number("PMI_RANK") ||
         environment_number("OMPI_COMM_WORLD_SIZE");
}

bool is_on_one_node() {
  if (const auto size = environment_number("OMPI_COMM_WORLD_SIZE")) {
    return size == environment_number("OMPI_COMM_WORLD_LOCAL_SIZE");
  }
  if (const auto n_nodes = environment_number("SLURM_STEP_NUM_NODES")) return n_nodes == 1;
  return !has_launcher();
}

}  // namespace

// Open MPI spends over a second looking for networks that one node does not need.
bool tune_for_one_node() {
  if (!is_on_one_node()) return false;
  // A choice that the user has made stands whole. Any text reads as some number.
  if (!environment_number("OMPI_MCA_pml") && !environment_number("OMPI_MCA_btl")) {
    set_default_environment("OMPI_MCA_pml", "ob1");
    // Without a launcher, nothing removes the shared memory's file, and a later job that happens to
    // get the same name crashes on its content.
    set_default_environment("OMPI_MCA_btl", has_launcher() ? "self,vader" : "self");
  }
  return set_default_environment("UCX_MEM_EVENTS", "no");
}

MpiSession::MpiSession() {
  tune_for_one_node();
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level);
}

MpiSession::~MpiSession() { MPI_Finalize(); }

World::World(MPI_Comm communicator, double timeout_s)
    : all_(Group::copy_of(communicator)),
      node_(all_.split_by_node()),
      hosts_(all_.all_gather(host_name())) {
  int level = 0;
  MPI_Query_thread(&level);
  if (level < MPI_THREAD_MULTIPLE) fail("MPI must be started with MPI_THREAD_MULTIPLE");
  if (size() == 1) return;
  std::vector<std::string> names(size());
  for (int rank = 0; rank < size(); ++rank) names[rank] = name(rank);
  watchdog_ = std::make_unique<Watchdog>(all_, std::move(names), timeout_s);
}

std::string World::name(int rank) const { return fmt::format("rank {} on {}", rank, host(rank)); }

void World::together(const std::function<void()>& work) const {
  std::string outcome;
  try {
    work();
  } catch (const std::exception&) {
    outcome = Failure::current().serialise();
  }
  const std::vector<std::string> outcomes = all_.all_gather(outcome);
  const auto first = std::ranges::find_if(outcomes, [](const auto& text) { return !text.empty(); });
  if (first == outcomes.end()) return;
  Failure failure = Failure::parse(*first);
  const auto rank = static_cast<int>(first - outcomes.begin());
  if (rank != 0 || (size() > 1 && failure.exit_code != kExitBadInput)) {
    failure.message = name(rank) + ": " + failure.message;
  }
  failure.raise();
}

void World::end_job() const {
  if (!watchdog_) throw;
  Failure failure = Failure::current();
  if (failure.exit_code != kExitBadInput) failure.message = name(rank()) + ": " + failure.message;
  watchdog_->end_job(failure);
}

bool is_first_launched() {
  for (const char* name : {"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"}) {
    if (const auto rank = environment_number(name)) return rank == 0;
  }
  return !environment_number("SLURM_STEP_NUM_TASKS") ||
         environment_number("SLURM_PROCID").value_or(0) == 0;
}

void check_launch(int world_size) {
  if (world_size > 1) return;
  // mpirun starts its helpers with srun, so its own count goes before the step's.
  const auto by_mpirun = environment_number("OMPI_COMM_WORLD_SIZE");
  const auto n_tasks = by_mpirun ? std::nullopt : environment_number("SLURM_STEP_NUM_TASKS");
  // An interactive shell from `srun --pty` has the step's count too, but runs on one task alone.
  if (n_tasks > 1 && !environment_number("SLURM_PTY_PORT")) {
    refuse(
        "srun started {} tasks, but MPI did not join them, so each would do the whole job as "
        "rank 0. Use srun --mpi=pmix, or mpirun inside the allocation",
        *n_tasks);
  }
  const auto n_started = by_mpirun ? by_mpirun : environment_number("PMI_SIZE");
  if (n_started > 1) {
    refuse(
        "the launcher started {} processes, but MPI did not join them, so each would do the "
        "whole job as rank 0. Use the mpirun of the MPI that dropcast was built with, as "
        "launch/mpirun.sh does",
        *n_started);
  }
}

}  // namespace dropcast
