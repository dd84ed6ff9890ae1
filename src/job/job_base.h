#pragma once

#include "job/compiler.h"
#include "job/summary.h"

namespace dropcast {

/// One job on one rank: what a job on rows and one on cases have in common. Calls are collective,
/// except for those that are said to be rank 0's.
class JobBase {
 public:
  /// All three must outlive it.
  JobBase(Cluster& cluster, const Settings& settings, const Caller& caller);
  JobBase(const JobBase&) = delete;
  JobBase& operator=(const JobBase&) = delete;
  virtual ~JobBase() = default;

  /// As `run_job`.
  bool run();

 protected:
  // `run` calls these in this order.

  /// Makes `compiler_`, for the shapes that the members will get.
  virtual void analyse(MemberFiles files) = 0;
  /// Makes that the model to sample.
  virtual void use(Compiler::Result model) { model_ = std::move(model); }
  /// Rank 0's.
  virtual void open_recorder() = 0;
  /// Starts again from the first row whenever the audit finds a fault.
  virtual Outcome sample_until_trusted() = 0;
  /// Rank 0's. Waits for the writes, and gives the number of rows that are done.
  virtual int64_t finish_writing() = 0;
  /// Rank 0's. Checkpoints, if the run `can_be_resumed`.
  virtual void save() = 0;
  /// The rows to label, where it takes all ranks to find them.
  virtual Choice choose() { return {}; }
  /// Rank 0's.
  virtual StoredRows stored_rows() const = 0;

  bool can_be_resumed() const;
  void forget_earlier_run();

  Cluster& cluster_;
  const World& world_;
  const Settings& settings_;
  const Caller& caller_;
  Grid grid_;
  Console console_;
  RunTimes times_;
  Notes notes_;
  Rounding rounding_;         ///< Of all ranks. It stays if it has ruled fp16 out.
  Json previous_;             ///< The checkpoint that is resumed, or null.
  int64_t resumed_from_ = 0;  ///< The rows that it has done, of all sets end to end.
  std::unique_ptr<Feed> feed_;
  std::unique_ptr<Compiler> compiler_;
  Compiler::Result model_;
  // On rank 0.
  std::unique_ptr<Folder> folder_;
  std::unique_ptr<Identity> identity_;

 private:
  void open();
  /// Returns false if there is nothing left to do.
  bool find_start();
  /// Checkpoints, and then refuses `bad_row` unless that is empty.
  void end_steps(const std::string& bad_row);
  void publish();
};

}  // namespace dropcast
