#include "sampler/trimming.h"

#include "sampler/self_check.h"
#include "support/errors.h"

namespace dropcast {
namespace {

Tensors run_one_sample(const Plan& plan, const Tensors& rows) {
  const at::Device device = rows[0].device();
  const int64_t n_rows = rows[0].size(0);
  const at::Tensor ids = at::arange(n_rows, at::device(device).dtype(at::kLong));
  return plan.sampled.run(plan.shared.run(rows, {device, n_rows}), {device, n_rows, 1, 0, 0, ids});
}

Trimming describe_inputs(const std::vector<InputSpec>& specs, const Tensors& examples) {
  Trimming trimming;
  for (size_t i = 0; i < specs.size(); ++i) {
    if (!specs[i].has_dynamic_length()) continue;
    if (!trimming.inputs.empty() && examples[i].size(1) != trimming.full_length) return {};
    trimming.full_length = examples[i].size(1);
    trimming.least_length = std::max(trimming.least_length,
                                     specs[i].row_axes.value_or(std::vector<AxisSpec>(1))[0].least);
    trimming.inputs.push_back(i);
    if (specs[i].name.find("mask") != std::string::npos) trimming.markers.push_back(i);
  }
  if (trimming.markers.empty()) trimming.markers = trimming.inputs;
  return trimming;
}

}  // namespace

at::Tensor Trimming::lengths(const Tensors& rows) const {
  at::Tensor is_used = at::zeros({}, rows[0].options().dtype(at::kBool));
  for (const size_t i : markers)
    is_used = is_used | (rows[i] != 0).reshape({rows[i].size(0), full_length, -1}).any(2);
  const at::Tensor ends =
      (is_used * at::arange(1, full_length + 1, is_used.options().dtype(at::kLong))).amax(1).cpu();
  // A row that is all padding has no length of its own.
  return ends.masked_fill(ends == 0, full_length).clamp_min(least_length);
}

Tensors Trimming::trim(Tensors rows, int64_t length) const {
  for (const size_t i : inputs) rows[i] = rows[i].narrow(1, 0, length).contiguous();
  return rows;
}

Tensors Trimming::restore(Tensors trimmed) const {
  for (const size_t i : outputs) {
    trimmed[i] =
        at::constant_pad_nd(trimmed[i].transpose(1, -1), {0, full_length - trimmed[i].size(1)})
            .transpose(1, -1);
  }
  return trimmed;
}

std::optional<Trimming> find_trimming(const Plan& plan, const std::vector<InputSpec>& specs,
                                      const Tensors& examples, bool ignores_padding) {
  Trimming trimming = describe_inputs(specs, examples);
  const int64_t length =
      std::max(trimming.least_length, std::min<int64_t>(trimming.full_length / 2, 13));
  if (trimming.inputs.empty() || length >= trimming.full_length) return std::nullopt;
  const int64_t n_rows = plan.padded(1);
  const Tensors padded = clone(take_rows(pad_rows(examples, n_rows), {0, n_rows}));
  for (const size_t i : trimming.markers) {
    padded[i].slice(1, length).zero_();
    // The part that is kept must not be padding itself.
    padded[i].narrow(1, 0, length).masked_fill_(padded[i].narrow(1, 0, length) == 0, 1);
  }
  try {
    const Tensors whole = run_one_sample(plan, padded);
    const Tensors trimmed = run_one_sample(plan, trimming.trim(padded, length));
    for (size_t i = 0; i < whole.size(); ++i) {
      const bool has_length = trimmed[i].sizes() != whole[i].sizes();
      if (has_length && (!ignores_padding || whole[i].size(1) != trimming.full_length))
        return std::nullopt;
      if (has_length) trimming.outputs.push_back(i);
      const double error =
          relative_distance(trimmed[i], has_length ? whole[i].narrow(1, 0, length) : whole[i]);
      if (error > (plan.has_half_precision ? 3e-2 : 2e-5)) return std::nullopt;
    }
  } catch (const InputError&) {
    return std::nullopt;
  }
  return trimming;
}

}  // namespace dropcast
