#pragma once

#include "tasks/task.h"

namespace dropcast {

/// Where rank 0 puts the finished rows of one set, which come in order. A long row may come in
/// several of the plan's parts.
class Sink {
 public:
  virtual ~Sink() = default;

  virtual void write(Range rows, int64_t part, Arrays arrays) = 0;
  /// `values` is [rows, samples, n]. `samples` count those of all members, end to end.
  virtual void write_samples(Range rows, int64_t part, Range samples, const at::Tensor& values) = 0;
  /// All row groups have given their batches of a step, whole.
  virtual void end_step() {}
};

}  // namespace dropcast
