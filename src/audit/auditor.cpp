#include "audit/auditor.h"

#include "plan/reference.h"
#include "support/errors.h"

namespace dropcast {
namespace {

constexpr double kFloatRounding = 0x1p-24;
/// The runs with other rounding that may explain a difference: three patterns, each both ways.
constexpr size_t kJitters = 6;
/// Split products must leave room for float32's own rounding, within 2e-5 of float64.
constexpr double kMostSplitError = 1.8e-5;

double rounding_of(const Analysis& model, Arithmetic arithmetic) {
  if (model.has_half_precision || arithmetic == Arithmetic::kBFloat) return 0x1p-8;
  return is_float32(arithmetic) ? kFloatRounding : 0x1p-9;
}

/// Two NaNs, or two equal infinities, are no distance apart.
at::Tensor distance(const at::Tensor& a, const at::Tensor& b) {
  return (a - b)
      .abs()
      .nan_to_num(INFINITY, INFINITY)
      .masked_fill((a == b) | (a.isnan() & b.isnan()), 0);
}

}  // namespace

Auditor::Auditor(const Analysis& model, const Plan& plan, const SamplerOptions& options)
    : model_(model),
      plan_(plan),
      options_(options),
      rounding_(rounding_of(model, plan.arithmetic)) {}

double Auditor::tolerance() const { return std::max(2e-4, 16 * rounding_); }

Tile Auditor::tile_for(const Evidence& evidence, int64_t sample) const {
  return {options_.device,
          evidence.row_ids.size(0),
          1,
          sample,
          options_.seed,
          evidence.row_ids.to(options_.device),
          false,
          options_.stratum};
}

Tensors Auditor::comparable(const Tensors& outputs, const Evidence& evidence) const {
  Tensors values = collect(outputs, [&](const at::Tensor& output) {
    return output.to(options_.device).to(at::kDouble);
  });
  if (!plan_.trimming) return values;
  const at::Tensor is_padding =
      (at::arange(plan_.full_length()) >= plan_.trimming->lengths(evidence.inputs).unsqueeze(1))
          .to(options_.device);
  for (const size_t i : plan_.trimming->outputs) {
    Shape shape = is_padding.sizes().vec();
    shape.resize(values[i].dim(), 1);
    values[i] = values[i].masked_fill(is_padding.view(shape), 0);
  }
  return values;
}

std::string Auditor::check(const Evidence& evidence, int64_t sample) {
  const Tensors inputs = to_device(evidence.inputs, options_.device);
  const auto run = [&](const Program& program) {
    Tensors outputs = program.run(inputs, tile_for(evidence, sample));
    if (const Parts& parts = plan_.parts; parts.divides_rows())
      outputs[0] = outputs[0].narrow(1, parts.first_token(evidence.part), parts.length).clone();
    return comparable(outputs, evidence);
  };
  const Tensors actual = comparable(evidence.outputs, evidence);
  const Tensors expected = run(model_.reference);
  std::vector<Tensors> jittered;
  for (size_t i = 0; i < expected.size(); ++i) {
    if (expected[i].numel() == 0) continue;
    const at::Tensor gap = distance(actual[i], expected[i]);
    const at::Tensor scale = expected[i].abs().nan_to_num(0, 0) + typical_size(expected[i]);
    at::Tensor difference = (gap / scale).masked_fill(gap == 0, 0);
    // After a threshold, or where large terms cancel, any change in rounding shows as much.
    for (size_t trial = 0; trial < kJitters && difference.max().item<double>() > tolerance();
         ++trial) {
      // A reference that does not repeat itself would explain anything.
      if (trial == 0 && (distance(run(model_.reference)[i], expected[i]) > tolerance() * scale)
                            .any()
                            .item<bool>())
        break;
      if (trial == jittered.size()) {
        const double size = tolerance() / (trial % 2 == 0 ? 4 : -4);
        jittered.push_back(
            run(jitter_reference(model_.reference, size, static_cast<int>(trial / 2))));
      }
      const at::Tensor sway = distance(jittered[trial][i], expected[i]);
      const at::Tensor is_sensitive =
          (difference > tolerance()) & (gap <= tolerance() * scale + 2 * (sway + sway.median()));
      totals_.n_sensitive += is_sensitive.sum().item<int64_t>();
      difference = difference.masked_fill(is_sensitive, 0);
    }
    const auto worst = difference.argmax().item<int64_t>();
    const auto largest = difference.flatten()[worst].item<double>();
    if (largest > tolerance()) {
      const size_t n_own = model_.outputs.size();
      return fmt::format(
          "for row {} and sample {}, the output {} has {:.6g} where the model's own graph has "
          "{:.6g}",
          evidence.row_ids[worst / expected[i][0].numel()].item<int64_t>(), sample,
          (i < n_own ? model_.outputs[i] : model_.added_outputs[i - n_own]).name,
          actual[i].flatten()[worst].item<double>(), expected[i].flatten()[worst].item<double>());
    }
    totals_.largest_difference = std::max(totals_.largest_difference, largest);
    totals_.n_values += expected[i].numel();
  }
  totals_.n_rows += evidence.row_ids.size(0);
  const bool is_split = plan_.arithmetic == Arithmetic::kSplit && !model_.has_half_precision;
  return is_split ? check_split_error(actual, expected) : "";
}

std::string Auditor::check_split_error(const Tensors& actual, const Tensors& expected) {
  const auto sum_squares = [](const at::Tensor& x) {
    return x.nan_to_num(0, 0, 0).square().sum().item<double>();
  };
  squares_.resize(expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    auto& [of_errors, of_values] = squares_[i];
    of_errors += sum_squares(actual[i] - expected[i]);
    of_values += sum_squares(expected[i]);
    if (const double error = std::sqrt(of_errors / of_values); error > kMostSplitError)
      return fmt::format("an output is off by {:.2g} of its size", error);
  }
  return {};
}

}  // namespace dropcast
