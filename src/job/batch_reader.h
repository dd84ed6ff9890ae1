#pragma once

#include <deque>

#include "job/setup.h"
#include "support/worker.h"

namespace dropcast {

/// Reads a leader's batches ahead of their steps.
///
/// For the CPU, each worker reads a batch. For a GPU, whose batches are large, the workers divide
/// each one, and read into pinned memory. LibTorch hands that out again once it has been uploaded.
class BatchReader {
 public:
  /// `positions` gives those of a step, and none after the last.
  BatchReader(const Setup& setup, PhaseTimes& times, std::function<Range(int64_t)> positions);

  /// The steps must come in order.
  Batch take(int64_t step);

 private:
  struct Reading {
    Tensors pinned;
    std::vector<std::future<Batch>> pieces;
  };

  Reading start(Range positions);

  const Setup& setup_;
  PhaseTimes& times_;
  std::function<Range(int64_t)> positions_;
  std::deque<Reading> readings_;
  Workers workers_;
};

}  // namespace dropcast
