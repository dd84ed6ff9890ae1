#pragma once

#include <optional>

#include "data/dataset.h"
#include "job/caller.h"
#include "results/table.h"

namespace dropcast {

/// A job's rows, as one rank has them. Construction and `prepare` are collective.
struct Feed {
  /// `first_member` is needed on the leaders of row groups.
  Feed(const World& world, const RowGroup& group, const Settings& settings, const Caller& caller,
       const ModelFile* first_member);
  /// Checks the rows and labels for the task. Only then do batches have their labels.
  void prepare(const World& world, const Settings& settings, const Task& task);

  std::optional<Dataset> dataset;  ///< On the ranks that read: the leaders, or only rank 0.
  bool is_on_rank_0_alone;
  std::vector<SetInfo> sets;
  std::vector<std::string> input_names;
  /// The first rows, on the host. They show every rank the shapes of a batch. A job on cases
  /// puts a window here.
  Batch examples;
  Names names;  ///< On rank 0.
};

/// The rows of one set that are to be sampled, and what is wanted of them beside the statistics.
struct RowSource {
  const Feed& feed;
  size_t set = 0;
  Range rows;
  bool is_scored = false;  ///< The plain pass and each member are to have their own metrics.
  bool keeps_samples = false;
  int64_t n_traced = 0;  ///< The samples of the set's first rows, so many, are wanted in any case.

  const SetInfo& info() const { return feed.sets[set]; }
};

}  // namespace dropcast
