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

  void merge(const AuditTotals& other) {
    n_rows += other.n_rows;
    n_values += other.n_values;
    n_sensitive += other.n_sensitive;
    largest_difference = std::max(largest_difference, other.largest_difference);
  }
};

/// Some rows, and what a running plan made of them for one sample. All is on the host.
struct Evidence {
  Tensors inputs;
  at::Tensor row_ids;
  Tensors outputs;
  int64_t part = 0;  ///< Of the plan's parts, that the outputs are of.
};

/// Holds a plan against the file's own graph, on the same masks. It waits for the device.
class Auditor {
 public:
  /// All three must outlive it.
  Auditor(const Analysis& model, const Plan& plan, const SamplerOptions& options);

  /// Says how the evidence differs from the reference, or gives nothing if it does not.
  std::string check(const Evidence& evidence, int64_t sample);

  const AuditTotals& totals() const { return totals_; }
  /// The relative difference that counts as rounding.
  double tolerance() const;

 private:
  Tile tile_for(const Evidence& evidence, int64_t sample) const;
  /// On the device, in float64, and with zeros where trimming leaves an output out.
  Tensors comparable(const Tensors& outputs, const Evidence& evidence) const;
  std::string check_split_error(const Tensors& actual, const Tensors& expected);

  const Analysis& model_;
  const Plan& plan_;
  const SamplerOptions& options_;
  double rounding_;  ///< The relative size of one rounding, in the coarsest type.
  AuditTotals totals_;
  /// For each output, over the rows so far: the sums of squares of the plan's difference from the
  /// reference, and of the reference.
  std::vector<std::pair<double, double>> squares_;
};

}  // namespace dropcast
