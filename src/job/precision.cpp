#include "job/precision.h"

#include "job/agreement.h"
#include "job/torch_settings.h"

namespace dropcast {
namespace {

constexpr const char* kOnCpu = "the job runs on the CPU";

bool cpu_has(const std::string& precision) {
#if defined(__x86_64__)
  if (precision == "bf16") return __builtin_cpu_supports("avx512bf16");
  if (precision == "fp16") return __builtin_cpu_supports("avx512fp16");
#endif
  return precision == "fp32" || precision == "auto";
}

Arithmetic arithmetic_named(const std::string& name) {
  const auto* found = std::ranges::find(kArithmeticNames, name);
  if (found == kArithmeticNames.end()) refuse("the checkpoint has the unknown arithmetic {}", name);
  return static_cast<Arithmetic>(found - kArithmeticNames.begin());
}

/// The node because of which a member runs as its file has it, if any does.
std::string why_alone(const std::vector<MemberFacts>& members) {
  return std::ranges::max(members, {}, &MemberFacts::runs_alone).runs_alone;
}

Json to_json(const Rounding& rounding) {
  return {{"rows", rounding.n_rows},
          {"mean_shift", rounding.mean_shift},
          {"variance_change", rounding.variance_change}};
}

/// Empty if nothing speaks against it.
std::string why_not_fp16(const Settings& settings, const std::vector<MemberFacts>& members,
                         bool is_on_gpu) {
  if (!is_on_gpu) return kOnCpu;
  if (!std::ranges::all_of(members, &MemberFacts::n_sites))
    return "nothing is drawn, so there is no Monte Carlo error to weigh rounding against";
  if (settings.no_audit || settings.no_rewrites) return "the audit or the rewrites are off";
  if (!why_alone(members).empty()) return "the model runs as its file has it";
  return std::ranges::any_of(members, &MemberFacts::has_half_precision)
             ? "the model has 16-bit values of its own, which it keeps"
             : "";
}

}  // namespace

void use_precision(const std::string& precision, const std::optional<Gpu>& gpu) {
  if (gpu ? gpu->generation < Gpu::kAmpere && (precision == "tf32" || precision == "bf16")
          : !cpu_has(precision)) {
    refuse("--precision {} needs hardware for it, which this {} lacks", precision,
           gpu ? gpu->name : "CPU");
  }
  set_torch_flags(precision);
}

Precision::Precision(const Settings& settings, const std::vector<MemberFacts>& members,
                     bool is_on_gpu)
    : asked_(settings.precision),
      float32_(is_on_gpu && !settings.no_rewrites && why_alone(members).empty()
                   ? Arithmetic::kSplit
                   : Arithmetic::kFloat) {
  if (asked_ == "auto") {
    why_ = why_not_fp16(settings, members, is_on_gpu);
    arithmetic_ = why_.empty() ? Arithmetic::kHalf : float32_;
    return;
  }
  arithmetic_ = asked_ == "fp32" ? float32_ : arithmetic_named(asked_);
  if (!is_float32(arithmetic_) && !why_alone(members).empty()) {
    refuse("--precision {} is not for this model, which runs as its file has it because of {}",
           asked_, why_alone(members));
  }
}

std::string Precision::name() const {
  return is_float32(arithmetic_) ? "fp32" : kArithmeticNames.at(static_cast<size_t>(arithmetic_));
}

void Precision::limit_to(const Kernels& kernels) {
  if (!kernels.has(Kernel::kSplitProducts)) float32_ = Arithmetic::kFloat;
  if (arithmetic_ == Arithmetic::kSplit) arithmetic_ = float32_;
  if (arithmetic_ == Arithmetic::kHalf && !kernels.has(Kernel::kChains))
    step_back("the GPU runs without chains");
}

void Precision::resume(const Json& before, int64_t n_rows_done) {
  const Arithmetic kept =
      before.is_null() ? Arithmetic::kFloat : arithmetic_named(before.at("arithmetic"));
  if (is_float32(kept) && arithmetic_ == Arithmetic::kHalf)
    step_back("the run that this one resumes was in float32");
  if (kept == Arithmetic::kFloat && arithmetic_ == Arithmetic::kSplit) arithmetic_ = kept;
  // A reason that the other run had from its device alone may not hold here.
  if (!before.is_null() && !before.at("why").get<std::string>().empty() &&
      before.at("why") != kOnCpu)
    why_ = before.at("why");
  if (kept == Arithmetic::kHalf && is_float32(arithmetic_) && n_rows_done > 0)
    why_ += fmt::format(". The first {} rows were done in fp16", n_rows_done);
}

std::string Precision::step_back(const std::string& fault) {
  if (arithmetic_ == Arithmetic::kSplit) {
    arithmetic_ = Arithmetic::kFloat;
    return fmt::format("split products won't do: {}. Starting again with plain ones", fault);
  }
  if (arithmetic_ != Arithmetic::kHalf || asked_ != "auto") return {};
  arithmetic_ = float32_;
  why_ = fault;
  return fmt::format("fp16 won't do: {}. Starting again in float32", fault);
}

std::string Precision::judge(const Rounding& rounding) const {
  if (asked_ != "auto") {
    if (rounding.added_variance <= Rounding::kMostVarianceChange) return {};
    refuse(
        "--precision {} changes the spread of the samples: its rounding is {:.0f}% of their "
        "variance, and may be {:.0f}%. Use {}fp32",
        asked_, 100 * rounding.added_variance, 100 * Rounding::kMostVarianceChange,
        asked_ == "bf16" ? "fp16 or " : "");
  }
  if (rounding.mean_shift >= Rounding::kMostMeanShift) {
    return fmt::format("its rounding moves a row's means by {:.2g} of their standard error",
                       rounding.mean_shift);
  }
  if (rounding.variance_change < Rounding::kMostVarianceChange) return {};
  return fmt::format("its rounding changes a row's variances by {:.1f}%",
                     100 * rounding.variance_change);
}

std::string Precision::overflow() const {
  if (asked_ != "auto")
    refuse("a value is NaN or too large for --precision {}. Use auto or fp32", asked_);
  return "a value is NaN or too large for it";
}

Json Precision::checkpoint() const {
  return {{"arithmetic", kArithmeticNames.at(static_cast<size_t>(arithmetic_))}, {"why", why_}};
}

Json Precision::describe(const Rounding& rounding) const {
  Json json = {{"used", name()}, {"split_products", arithmetic_ == Arithmetic::kSplit}};
  if (!why_.empty()) json["why"] = why_;
  if (rounding.n_rows > 0) json["rounding"] = to_json(rounding);
  return json;
}

Rounding merge_over_ranks(const World& world, const Rounding& own) {
  Rounding all;
  for (const Json& json : gather_json(world, to_json(own)))
    all.merge({json.at("rows"), json.at("mean_shift"), json.at("variance_change")});
  return all;
}

}  // namespace dropcast
