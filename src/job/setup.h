#pragma once

#include <future>
#include <memory>
#include <optional>

#include "audit/schedule.h"
#include "cluster/grid.h"
#include "cluster/placement.h"
#include "data/dataset.h"
#include "job/precision.h"
#include "job/timer.h"
#include "results/folder.h"
#include "results/table.h"
#include "sampler/tally.h"
#include "tasks/task.h"

namespace dropcast {

/// All that a rank needs to run the steps. Construction is collective. If it fails, it throws the
/// same error on every rank, and has written nothing.
struct Setup {
  Setup(const World& ranks, Settings given);

  const World& world;
  Settings settings;
  std::vector<Placement> placements;
  at::Device device = at::kCPU;
  Grid grid;
  Group group;  ///< This rank's row group.
  std::unique_ptr<Transport> transport;
  std::string transport_note;

  std::unique_ptr<Folder> folder;  ///< On rank 0.
  std::optional<Dataset> dataset;  ///< On the leaders of row groups.
  Names names;                     ///< On rank 0.
  std::string model_format;
  /// The first rows, on the host. They show every rank the shapes of a batch.
  Batch examples;
  Analysis model;
  std::unique_ptr<Task> task;
  StoppingRule stopping;
  /// What `part_task` makes of one row and one sample, for shapes and dtypes.
  Features example_features;
  Kernels kernels;  ///< Those that all ranks have.
  /// What takes the plain path on a GPU for want of a kernel, and why.
  std::vector<std::string> kernel_notes;
  Precision precision;
  Plan plan;
  Plan exact_plan;    ///< If the plan rounds: the same in plain float32.
  Rounding rounding;  ///< On the first rows. It stays if it has ruled fp16 out.
  SamplerOptions sampling;
  /// What the audit has found, each of which has turned some rewrites off.
  std::vector<std::string> mismatches;

  /// On rank 0: what a resumed run must have unchanged. Hashing the input takes a while.
  std::shared_future<Json> identity;
  Range rows;  ///< The positions that are left to do.
  bool is_finished = false;

  /// The task on what a tile gives: whole rows, or one of the plan's parts of them.
  const Task& part_task() const { return part_task_ ? *part_task_ : *task; }
  bool saves_samples() const { return settings.save_samples || settings.augment.saves_inputs; }
  int n_workers() const;
  bool is_leader() const { return group.rank() == 0; }
  Range samples() const { return grid.samples(world.rank(), settings.samples); }
  /// Whether the pass without dropout runs too, to be scored beside the samples.
  bool scores_plain_pass() const;
  /// Makes the calling thread compute on this rank's device.
  void use_device() const;
  Auditor make_auditor() const { return {model, plan, sampling}; }
  RoundingGauge make_gauge() const { return {plan, exact_plan, sampling, settings.samples}; }
  AuditSchedule audit_schedule() const;

  /// Collective. After the audit has found a fault: says so, plans with a finer arithmetic or else
  /// with fewer rewrites, and makes all rows undone. Throws if there is no such plan.
  void step_back(const std::string& fault);

 private:
  void check_agreement(const std::string& what, const std::string& text) const;
  void make_model_and_task(const ModelFile& file, const Shape& places);
  void prepare_dataset();
  void describe_statistics();
  void choose_kernels();
  void plan_with(Rewrites rewrites);
  void turn_rewrites_off(const std::string& mismatch);
  std::string gauge_first_rows();
  void choose_sizes();
  std::string audit_first_rows() const;
  void find_start(const std::string& model_digest);
  void check_resumable() const;

  std::unique_ptr<Task> part_task_;
};

}  // namespace dropcast
