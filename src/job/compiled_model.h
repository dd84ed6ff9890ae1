#pragma once

#include "audit/schedule.h"
#include "job/members.h"
#include "job/precision.h"
#include "sampler/tally.h"

namespace dropcast {

/// One model, planned for this rank's device. A model that is no ensemble is its only member.
struct Member {
  int64_t index = 0;
  Range samples;  ///< This rank's share of its own.
  Shape places;   ///< Of its inputs among a batch's.
  std::shared_ptr<const Analysis> analysis;
  std::shared_ptr<const Task> task;
  /// The task on what a tile gives: whole rows, or one of the plan's parts of them.
  std::shared_ptr<const Task> part_task;
  Plan plan;
  Plan exact_plan;  ///< If the plan rounds: the same in plain float32.
  SamplerOptions sampling;
  StoppingRule stopping;

  /// With the inputs in its own order, with its padding, and with no label there.
  Batch own_view(Batch batch) const {
    batch.inputs = collect(places, [&](int64_t place) { return batch.inputs[place]; });
    if (!analysis->tokens.padding) return batch;
    batch.padding = analysis->tokens.padding->flags(batch.inputs);
    if (!batch.labels.defined()) return batch;
    const at::Tensor labels = batch.labels;
    batch.labels = labels.masked_fill(along_tokens(batch.padding, labels),
                                      labels.is_floating_point() ? NAN : -1);
    return batch;
  }
  /// As in `SharedRows`, for its own view. No token that counts is cut off.
  at::Tensor lengths_of(const Batch& own) const {
    if (!sampling.tiling.trims) return {};
    at::Tensor lengths = plan.trimming->lengths(own.inputs);
    if (plan.trimming->outputs.empty() || (!own.targets.defined() && !own.padding.defined()))
      return lengths;
    const at::Tensor counts = own.targets.defined() ? own.targets >= 0 : ~own.padding;
    return at::maximum(lengths, (counts.cpu() * at::arange(1, counts.size(1) + 1)).amax(1));
  }
  Auditor make_auditor() const { return {*analysis, plan, sampling}; }
  RoundingGauge make_gauge(int64_t n_samples) const {
    return {plan, exact_plan, sampling, n_samples};
  }
};

/// All that a rank needs to sample rows of one shape. It never changes: a fault that the audit
/// finds leads to another.
struct CompiledModel {
  const Cluster& cluster;
  const RowGroup& group;
  const Settings& settings;
  Grid grid;
  std::vector<MemberFacts> facts;  ///< Of all members.
  Precision precision;
  /// What takes the plain path on a GPU for want of a kernel, and why.
  std::vector<std::string> plain_paths;
  /// What the audit has found, each of which has turned some rewrites off.
  std::vector<std::string> mismatches;

  std::vector<Member> members;  ///< This rank's. A leader's start with the first.
  /// What `part_task` makes of one row and one sample, for shapes and dtypes.
  Features example_features;
  Rounding rounding;  ///< On the first rows.

  const World& world() const { return cluster.world(); }
  const Task& task() const { return *members[0].task; }
  const Task& part_task() const { return *members[0].part_task; }
  // These three are the same for all members.
  const Parts& parts() const { return members[0].plan.parts; }
  int64_t batch_rows() const { return members[0].sampling.tiling.batch_rows; }
  const StoppingRule& stopping() const { return members[0].stopping; }
  /// What a later run needs to go on in the same way.
  Json checkpoint() const {
    return {{"mismatches", mismatches}, {"precision", precision.checkpoint()}};
  }
  /// Whether a pass without dropout can be scored beside the samples.
  bool has_plain_pass() const {
    return std::ranges::any_of(facts, &MemberFacts::n_sites) &&
           std::ranges::all_of(facts, &MemberFacts::has_plain_pass);
  }
};

}  // namespace dropcast
