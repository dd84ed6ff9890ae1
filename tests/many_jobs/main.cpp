// Runs many jobs in one launch, since loading LibTorch takes longer than a small job.
//
// Rank 0 reads a command line at a time from standard input, with tabs between its words, and
// answers each with a line: the exit code, then any error.

#include <iostream>

#include <boost/algorithm/string.hpp>

#include "cli/command.h"
#include "job/job.h"
#include "support/errors.h"
#include "support/tensors.h"

namespace {

std::string answer(const dropcast::World& world, const std::string& line) {
  std::vector<std::string> words;
  boost::split(words, line, boost::is_any_of("\t"));
  try {
    const std::atomic<bool> never;
    dropcast::run_job(world, dropcast::parse_command(words).settings, {never});
    return "0";
  } catch (const dropcast::InputError& error) {
    return fmt::format("2 {:?}", error.what());
  } catch (const std::exception& error) {
    return fmt::format("1 {:?}", dropcast::message_of(error));
  }
}

}  // namespace

int main() {
  dropcast::tune_for_one_node();
  const dropcast::MpiSession mpi;
  const dropcast::World world(MPI_COMM_WORLD, 600);
  for (;;) {
    std::string line;
    if (world.is_root()) std::getline(std::cin, line);
    line = world.all().broadcast(line);
    if (line.empty()) return 0;
    const std::string text = answer(world, line);
    if (world.is_root()) std::cout << text << '\n' << std::flush;
  }
}
