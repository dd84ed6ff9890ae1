#pragma once

#include <deque>

#include "job/compiled_model.h"
#include "job/feed.h"
#include "job/timer.h"
#include "support/worker.h"

namespace dropcast {

/// Reads a leader's batches ahead of their steps.
///
/// For the CPU, each worker reads a batch. For a GPU, whose batches are large, the workers divide
/// each one into pieces, which they read into pinned memory and upload. Pinning is slow, so the
/// pieces are small, and LibTorch hands the same memory out again.
class BatchReader {
 public:
  /// `positions` gives those of a step, and none after the last.
  BatchReader(const CompiledModel& model, const RowSource& source, PhaseTimes& times,
              std::function<Range(int64_t)> positions);

  /// The steps must come in order. The inputs may be on the device, and the rest is on the host.
  Batch take(int64_t step);

 private:
  struct Reading {
    Tensors on_gpu;
    std::vector<std::future<Batch>> pieces;
  };

  Reading start(Range positions);
  /// Gives all but the inputs.
  Batch read_to_gpu(Range positions, const Tensors& targets) const;

  const RowSource& source_;
  at::Device device_;  ///< That the workers read to.
  int n_workers_;
  PhaseTimes& times_;
  std::function<Range(int64_t)> positions_;
  std::deque<Reading> readings_;
  Workers workers_;
};

}  // namespace dropcast
