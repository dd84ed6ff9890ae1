#pragma once

#include <future>

#include "job/feed.h"
#include "job/members.h"
#include "results/folder.h"

namespace dropcast {

/// On rank 0: what a resumed run must have unchanged.
class Identity {
 public:
  /// Begins to hash the input, which takes a while, unless the results are scratch. `settings` and
  /// `feed` must outlive it.
  Identity(const Settings& settings, const Feed& feed, const std::vector<MemberFacts>& members,
           bool is_scratch);

  /// Waits for the hashing, and throws if that has found the input damaged.
  const Json& json() const { return json_.get(); }
  bool is_ready() const {
    return json_.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
  }
  /// Adds it to a checkpoint or a summary, for a run that has done the first `n_positions`.
  void add_to(Json& record, int64_t n_positions) const;
  /// Refuses if the folder holds a run of something else.
  void check_resumable(const Folder& folder) const;

 private:
  Json make(const std::string& model_digest) const;

  const Settings& settings_;
  const Feed& feed_;
  const Dataset& dataset_;
  bool is_scratch_;
  std::shared_future<Json> json_;
};

}  // namespace dropcast
