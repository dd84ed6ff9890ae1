#pragma once

#include "job/caller.h"
#include "tasks/task.h"

namespace dropcast {

/// The models of a job, by their index, of which a rank has only those that it runs.
using MemberFiles = std::map<int64_t, OpenedModel>;

/// Collective.
MemberFiles open_members(const Cluster& cluster, const Settings& settings, const Grid& grid,
                         const Caller& caller);

/// Calls `work`. In an ensemble, a refusal then names the member.
void for_member(const Settings& settings, int64_t member, const std::function<void()>& work);

/// The first keeps the job's seed, and each other has one of its own.
uint64_t seed_of_member(uint64_t seed, int64_t member);

/// For each of a member's inputs, its place among the job's, which have those names and first rows;
/// or -1 for an optional one that is left out. Refuses a member that takes others.
Shape match_inputs(const ModelFile& member, const std::vector<std::string>& names,
                   const Tensors& rows);

/// What all ranks know of a member.
struct MemberFacts {
  std::string digest;
  Json description;  ///< For the summary.
  Json layout;       ///< Of its samples, which is the same for all members.
  std::vector<double> rates;
  std::string runs_alone;
  int64_t n_sites = 0;  ///< That are on.
  bool has_half_precision = false;
  bool has_plain_pass = false;

  static MemberFacts of(const OpenedModel& opened, const Analysis& model, const Task& task);
};

/// Collective. Those of all members. Refuses members whose results can't be pooled, and ranks that
/// have different files.
std::vector<MemberFacts> share_facts(const World& world, const Settings& settings, const Grid& grid,
                                     const std::map<int64_t, MemberFacts>& own);

}  // namespace dropcast
