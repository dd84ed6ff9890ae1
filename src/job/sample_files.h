#pragma once

#include "data/dataset.h"
#include "job/compiled_model.h"

namespace dropcast {

/// Stores one set's samples, each array as [samples, rows, ...].
class SampleFiles {
 public:
  /// `store` and `model` must outlive it.
  SampleFiles(ArrayStore& store, const CompiledModel& model, SetInfo set);

  /// As `Sink::write_samples`.
  void write(Range rows, int64_t part, Range samples, const at::Tensor& values) const;
  /// For an open-ended set, whose samples lie by row until the store has closed its ends.
  void close() const;

 private:
  void write_by_row(const std::string& name, const Shape& shape, Range rows, Range samples,
                    const at::Tensor& values) const;

  ArrayStore& store_;
  const Parts& parts_;
  SetInfo set_;
  int64_t n_samples_;
  std::vector<std::pair<std::string, Shape>> arrays_;
};

/// The arrays of samples that a set has, with their prefix, if it has any.
std::vector<std::pair<std::string, Shape>> sample_arrays(const Task& task, const SetInfo& set);

}  // namespace dropcast
