#pragma once

#include <string>

#include "sampler/sampler.h"

namespace dropcast {

/// How much an auditor has compared.
struct AuditTotals {
  int64_t n_rows = 0;
  int64_t n_values = 0;
  /// Relative to the value's size plus a typical one, and leaving out the sensitive values.
  double largest_difference = 0;
  /// Those that differ by more than the tolerance, as they do when the reference rounds otherwise.
  int64_t n_sensitive = 0;
};

/// Some rows, and what a running plan made of them for one sample. All is on the host.
struct Evidence {
  Tensors inputs;
  at::Tensor row_ids;
  Tensors outputs;
};

/// Holds a plan against the file's own graph, on the same masks. It waits for the device.
class Auditor {
 public:
  /// All three must outlive it. `precision` is the job's, as the user names it.
  Auditor(const Analysis& model, const Plan& plan, const SamplerOptions& options,
          std::string precision);

  /// Says how the evidence differs from the reference, or gives nothing if it does not. Refuses a
  /// precision whose rounding changes the spread of the rows so far.
  std::string check(const Evidence& evidence, int64_t sample);

  const AuditTotals& totals() const { return totals_; }
  /// The runs of the reference that checking a row takes.
  int64_t n_runs() const;
  /// The relative difference that counts as rounding.
  double tolerance() const;

 private:
  Tile tile_for(const Evidence& evidence, int64_t sample) const;
  /// On the host, in float64, and with zeros where trimming leaves an output out.
  Tensors comparable(const Tensors& outputs, const Evidence& evidence) const;
  void check_spread(const Evidence& evidence);

  const Analysis& model_;
  const Plan& plan_;
  const SamplerOptions& options_;
  std::string precision_;
  double rounding_;  ///< The relative size of one rounding, in the coarsest type.
  AuditTotals totals_;
  /// For each value of a row, over the rows so far: the variance of the reference, and that of the
  /// plan's difference from it.
  at::Tensor variance_;
  at::Tensor noise_;
};

}  // namespace dropcast
