#pragma once

#include "job/caller.h"
#include "support/connection.h"

namespace dropcast {

/// The modules that Python has exported, which the ranks keep from one job to the next.
class RemoteModels {
 public:
  /// `python` is rank 0's, and null elsewhere.
  explicit RemoteModels(Connection* python) : python_(python) {}

  /// For a request's "models": each has a "key" for its graph, and perhaps a "digest". Forgets the
  /// graphs that are not among those to be kept. `cluster` must outlive the result.
  std::map<std::string, Caller::OpenModel> for_job(const Cluster& cluster,
                                                   const nlohmann::json& request);
  void clear() { kept_.clear(); }

 private:
  OpenedModel open(const Cluster& cluster, const std::string& name, const nlohmann::json& model,
                   bool is_wanted);
  /// Collective.
  Message fetch(const World& world, const char* what, const std::string& name) const;

  Connection* python_;
  std::map<std::string, OpenedModel> kept_;
};

}  // namespace dropcast
