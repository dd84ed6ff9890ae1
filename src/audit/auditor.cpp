#include "audit/auditor.h"

#include "plan/reference.h"
#include "support/errors.h"

namespace dropcast {
namespace {

constexpr double kFloatRounding = 0x1p-24;
/// The runs with other rounding that may explain a difference: three patterns, each both ways.
constexpr size_t kJitters = 6;
/// The samples of a row from which its spread is taken.
constexpr int64_t kSpreadSamples = 8;
/// Rounding may add this share to the variances, on average.
constexpr double kMostNoise = 0.02;

double rounding_of(const Analysis& model, const std::string& precision) {
  if (model.has_half_precision || precision == "bf16") return 0x1p-8;
  return precision == "fp32" ? kFloatRounding : 0x1p-11;
}

/// Two NaNs, or two equal infinities, are no distance apart.
at::Tensor distance(const at::Tensor& a, const at::Tensor& b) {
  return (a - b)
      .abs()
      .nan_to_num(INFINITY, INFINITY)
      .masked_fill((a == b) | (a.isnan() & b.isnan()), 0);
}

}  // namespace

Auditor::Auditor(const Analysis& model, const Plan& plan, const SamplerOptions& options,
                 std::string precision)
    : model_(model),
      plan_(plan),
      options_(options),
      precision_(std::move(precision)),
      rounding_(rounding_of(model, precision_)) {}

int64_t Auditor::n_runs() const { return precision_ == "fp32" ? 1 : 1 + 2 * kSpreadSamples; }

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
  Tensors values =
      collect(outputs, [](const at::Tensor& output) { return output.cpu().to(at::kDouble); });
  if (!plan_.trimming) return values;
  const at::Tensor is_padding =
      at::arange(plan_.full_length()) >= plan_.trimming->lengths(evidence.inputs).unsqueeze(1);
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
    return comparable(program.run(inputs, tile_for(evidence, sample)), evidence);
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
  if (precision_ != "fp32") check_spread(evidence);
  return {};
}

void Auditor::check_spread(const Evidence& evidence) {
  const Tensors inputs = to_device(evidence.inputs, options_.device);
  const auto flat = [&](const Tensors& outputs) {
    Tensors values = comparable(outputs, evidence);
    values.resize(model_.outputs.size());
    return at::cat(
               collect(values,
                       [](const at::Tensor& rows) { return rows.reshape({rows.size(0), 1, -1}); }),
               2)
        .nan_to_num(0, 0, 0);
  };
  Moments exact;
  Moments errors;
  for (int64_t sample = 0; sample < kSpreadSamples; ++sample) {
    const at::Tensor expected = flat(model_.reference.run(inputs, tile_for(evidence, sample)));
    errors.merge(Moments::of(flat(plan_.run(inputs, tile_for(evidence, sample))) - expected));
    exact.merge(Moments::of(expected));
  }
  variance_ = exact.variance().sum(0) + (variance_.defined() ? variance_ : at::zeros({}));
  noise_ = errors.variance().sum(0) + (noise_.defined() ? noise_ : at::zeros({}));
  const auto share =
      (noise_ / variance_).masked_select(variance_ > 0).clamp_max(1).mean().item<double>();
  if (share > kMostNoise) {
    refuse(
        "--precision {} changes the spread of the samples: its rounding is {:.0f}% of their "
        "variance, "
        "and may be {:.0f}%. Use {}fp32",
        precision_, 100 * share, 100 * kMostNoise, precision_ == "bf16" ? "fp16 or " : "");
  }
}

}  // namespace dropcast
