#pragma once

#include "job/batch_reader.h"
#include "job/finish.h"
#include "job/member_run.h"

namespace dropcast {

/// Everything that moves between ranks during the steps. One thread at a time may make the
/// collective calls, and all ranks must make the same in the same order.
///
/// A rank's members are in its slots, from 0 up. The ranks exchange one slot at a time.
class Exchange {
 public:
  /// One round of the samples that a slot saves.
  struct Round {
    int64_t step;
    int64_t part;
    int64_t slot;
    int64_t index;
    int64_t length;
  };

  /// `sink` is rank 0's, and null elsewhere.
  Exchange(const CompiledModel& model, const RowSource& source, Sink* sink, PhaseTimes& times);

  /// Both shrink when the end of an open-ended set comes.
  int64_t end() const { return end_; }
  int64_t n_steps() const { return grid_.n_steps({source_.rows.begin, end_}, model_.batch_rows()); }
  /// The positions of a row group's batch, which in the last step may be empty.
  Range positions(int64_t step, int row_group) const;
  Range positions(int64_t step) const { return positions(step, row_group_); }
  int64_t n_slots() const { return n_slots_; }
  /// The most samples that a rank has in that slot.
  int64_t largest_share(int64_t slot) const;
  bool has_plain_pass() const { return source_.is_scored && model_.has_plain_pass(); }

  /// The rows that this rank reads for the step, if any. It is not collective.
  Batch read(int64_t step);
  /// False if any rank wants to stop, or if the set has ended before this step.
  bool agree_to_go_on(int64_t step, const Batch& read, bool wants_to_stop);
  /// Brings what `read` gave to the groups' devices.
  Batch broadcast(int64_t step, const Batch& read);
  /// Joins the ranks' equal pieces of the boundary values.
  Tensors join_boundary(const Tensors& pieces);
  /// Brings each rank's samples, [rows, samples, n], to rank 0.
  void save_samples(const Round& round, const at::Tensor& kept);
  /// Merges the group's statistics, and brings the finished rows to rank 0.
  void gather(int64_t step, const Batch& batch, std::vector<Share>& shares);

 private:
  Range rows_to_read(int64_t step) const;
  /// Gives each leader its batch of the rows that rank 0 has read for all.
  Batch deal(int64_t step, const Batch& read) const;
  /// The member in a rank's slot, and its samples, which are none if the slot is empty.
  std::pair<int64_t, Range> share_of(int rank, int64_t slot) const;
  /// From the rank's moments for each slot to, on the leader, the group's for each member. A rank
  /// has one entry for each `unit` samples of its share.
  std::vector<Moments> all_gather(std::vector<Moments> own, int64_t unit) const;
  std::vector<Estimate> gather_samples(std::vector<Share>& shares) const;
  std::vector<Estimate> gather_plain(std::vector<Share>& shares) const;

  const CompiledModel& model_;
  const Grid& grid_;
  const RowSource& source_;
  Sink* sink_;
  PhaseTimes& times_;
  int row_group_;
  int64_t n_slots_;
  std::atomic<int64_t> end_;
  BatchReader reader_;
};

}  // namespace dropcast
