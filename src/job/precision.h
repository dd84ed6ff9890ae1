#pragma once

#include <optional>
#include <string>

#include "audit/rounding.h"
#include "dropcast/settings.h"
#include "gpu/gpu.h"
#include "job/members.h"

namespace dropcast {

/// Sets LibTorch up for `--precision`, on a GPU or else the CPU. Refuses one that the hardware
/// lacks.
void use_precision(const std::string& precision, const std::optional<Gpu>& gpu);

/// The arithmetic of a job, which is the same on all ranks.
///
/// `auto` goes from fp16 to split float32 to plain float32, and `fp32` from the second to the
/// third, a step for each fault that the audit finds. Any other request is honoured or refused.
class Precision {
 public:
  Precision() = default;
  /// The first to try. Refuses a request that the model can't have.
  Precision(const Settings& settings, const std::vector<MemberFacts>& members, bool is_on_gpu);

  Arithmetic arithmetic() const { return arithmetic_; }
  /// "fp32", "tf32", "fp16" or "bf16".
  std::string name() const;

  /// Leaves out what those kernels can't do.
  void limit_to(const Kernels& kernels);
  /// Goes on as the run did whose `checkpoint()` that is. Null stands for plain float32's.
  void resume(const Json& before, int64_t n_rows_done);
  /// Takes the next step because of `fault`, and gives a sentence that says so. Gives nothing, and
  /// stays as it is, if there is no such step.
  std::string step_back(const std::string& fault);

  /// What is wrong with so much rounding, or with a value out of range. Empty if nothing is. Both
  /// refuse where the user has asked for this arithmetic.
  std::string judge(const Rounding& rounding) const;
  std::string overflow() const;

  Json checkpoint() const;
  /// For the summary.
  Json describe(const Rounding& rounding) const;

 private:
  std::string asked_ = "auto";
  Arithmetic arithmetic_ = Arithmetic::kFloat;
  Arithmetic float32_ = Arithmetic::kFloat;  ///< The fastest that the device has.
  std::string why_;                          ///< Why `auto` is not fp16.
};

/// Collective.
Rounding merge_over_ranks(const World& world, const Rounding& own);

}  // namespace dropcast
