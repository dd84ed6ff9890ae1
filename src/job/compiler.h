#pragma once

#include "job/compiled_model.h"
#include "job/feed.h"

namespace dropcast {

/// Analyses a rank's members once, and plans them as often as the audit asks. All calls are
/// collective, and throw the same error on every rank.
class Compiler {
 public:
  using Result = std::unique_ptr<const CompiledModel>;

  /// `feed` gives the shapes. It, `cluster` and `settings` must outlive this and its results.
  Compiler(Cluster& cluster, const Settings& settings, const Grid& grid, const MemberFiles& files,
           const Feed& feed, Console console);

  /// That of this rank's first member, as the settings have it.
  const Task& task() const { return *task_; }
  const std::vector<MemberFacts>& facts() const { return draft_.facts; }
  /// Whether a fault has been found, so that no row that is done can be trusted.
  bool has_stepped_back() const { return has_stepped_back_; }

  /// Goes on as the run did whose `checkpoint` that is, unless that is null.
  Result compile(const Json& checkpoint, int64_t n_rows_done);
  /// After the audit has found a fault: says so, and plans with a finer arithmetic or else with
  /// fewer rewrites. Throws if there is no such plan.
  Result step_back(const std::string& fault);
  /// The last result, for a regression with that noise.
  Result with_noise_precision(const CompiledModel& last, double precision);

 private:
  Member analyse_member(int64_t index, const ModelFile& file) const;
  void choose_kernels();
  Result plan();
  /// Gives what the audit finds on the first rows.
  std::string plan_member(Member& member, CompiledModel& model) const;
  void make_tasks(Member& member) const;
  Tiling choose_sizes(const Member& member, int64_t n_features) const;
  void turn_rewrites_off(const std::string& mismatch);

  const World& world_;
  Settings task_settings_;  ///< With the noise that is to be used.
  const Feed& feed_;
  Console console_;
  CompiledModel draft_;  ///< Without plans.
  std::shared_ptr<const Task> task_;
  std::vector<Kernels> kernels_;  ///< For each member, those that all of its ranks have.
  Rewrites rewrites_ = Rewrites::kAll;
  bool has_stepped_back_ = false;
};

}  // namespace dropcast
