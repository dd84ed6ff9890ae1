#pragma once

#include "job/sample_files.h"
#include "job/sink.h"

namespace dropcast {

/// A sink for a regression's calibration set, which finds the noise that makes its labels the most
/// likely. Its files are gone once it is.
class NoiseFit final : public Sink {
 public:
  NoiseFit(ArrayStore& store, const CompiledModel& model, const SetInfo& set);
  NoiseFit(const NoiseFit&) = delete;
  NoiseFit& operator=(const NoiseFit&) = delete;
  ~NoiseFit() override;

  void write(Range rows, int64_t part, Arrays arrays) override;
  void write_samples(Range rows, int64_t part, Range samples, const at::Tensor& values) override;
  /// On the model's scale, once all `n_rows` have come.
  double precision(int64_t n_rows);

 private:
  void store_squares(int64_t n_rows);

  ArrayStore& store_;
  SetInfo set_;
  SampleFiles samples_;
  std::vector<double> deviations_;
};

}  // namespace dropcast
