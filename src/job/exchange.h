#pragma once

#include "job/batch_reader.h"
#include "job/recorder.h"
#include "job/setup.h"

namespace dropcast {

/// One rank's statistics for one batch.
struct Share {
  Tally tally;
  Moments plain;    ///< On the last rank of a group, if the plain pass is scored.
  SharedRows rows;  ///< Kept until the device has done with them.
};

/// Everything that moves between ranks during the steps. One thread at a time may call it, and all
/// ranks must make the same calls in the same order.
class Exchange {
 public:
  /// `recorder` is rank 0's, and null elsewhere.
  Exchange(const Setup& setup, Recorder* recorder, PhaseTimes& times);

  int64_t n_steps() const {
    return setup_.grid.n_steps(setup_.rows, setup_.sampling.tiling.batch_rows);
  }
  /// The positions of a row group's batch, which in the last step may be empty.
  Range positions(int64_t step, int row_group) const;
  Range positions(int64_t step) const { return positions(step, row_group_); }

  /// Whether any rank wants to stop.
  bool vote(bool wants_to_stop);
  /// The group's batch on its leader, and else only the shapes. It is not collective.
  Batch read(int64_t step);
  /// Brings what `read` gave to the group's devices.
  Batch broadcast(int64_t step, const Batch& source);
  /// Joins the ranks' equal pieces of the boundary values.
  Tensors join_boundary(const Tensors& pieces);
  /// Brings one round of each rank's samples, [rows, samples, n], to rank 0.
  void save_samples(int64_t step, int64_t part, int64_t round, int64_t round_length,
                    const at::Tensor& kept);
  /// Merges the group's statistics in rank order, and brings the finished rows to rank 0.
  void gather(int64_t step, const Batch& batch, Share& share);

 private:
  /// A rank has one entry in `moments` for each `unit` samples of its share.
  void all_gather(Moments& moments, int64_t unit);
  void pass_to_leader(Moments& plain, const Moments& like) const;

  const Setup& setup_;
  Recorder* recorder_;
  PhaseTimes& times_;
  int row_group_;
  BatchReader reader_;
};

}  // namespace dropcast
