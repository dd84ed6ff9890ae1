#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cluster/group.h"
#include "cluster/watchdog.h"

namespace dropcast {

/// Sets variables that make MPI start quickly, if all ranks are on one node. Returns whether one is
/// new that libraries read as they are loaded.
bool tune_for_one_node();

/// Starts MPI, and ends it with this object.
class MpiSession {
 public:
  MpiSession();
  MpiSession(const MpiSession&) = delete;
  MpiSession& operator=(const MpiSession&) = delete;
  ~MpiSession();
};

/// The ranks of one job. Construction and destruction are collective.
class World {
 public:
  /// A rank that is silent for `timeout_s` ends the job.
  World(MPI_Comm communicator, double timeout_s);

  const Group& all() const { return all_; }
  const Group& node() const { return node_; }
  int rank() const { return all_.rank(); }
  int size() const { return all_.size(); }
  bool is_root() const { return rank() == 0; }
  const std::string& host(int rank) const { return hosts_.at(rank); }
  /// "rank 3 on node7".
  std::string name(int rank) const;

  /// Collective. Runs `work`, which must not leave others waiting. If it throws anywhere, every
  /// rank throws the first such error.
  void together(const std::function<void()>& work) const;
  /// The same, for work that only rank 0 does.
  void on_root(const std::function<void()>& work) const {
    together([&] {
      if (is_root()) work();
    });
  }

  /// For an exception that is being handled where other ranks may be waiting for this one: ends the
  /// job's processes with it. In a world of one, it throws it again.
  [[noreturn]] void end_job() const;

 private:
  Group all_;
  Group node_;
  std::vector<std::string> hosts_;
  std::unique_ptr<Watchdog> watchdog_;
};

/// Whether this process should speak for the job, judging by its launcher's variables alone.
bool is_first_launched();

/// Refuses a launch that made separate one-rank jobs of what was meant to be one.
void check_launch(int world_size);

}  // namespace dropcast
