#include "sampler/self_check.h"

#include "support/errors.h"

namespace dropcast {

double relative_distance(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor a = actual.to(at::kDouble).flatten();
  const at::Tensor b = expected.to(at::kDouble).flatten();
  if (a.sizes() != b.sizes() || !a.isfinite().equal(b.isfinite())) return 1;
  const auto norm = [](const at::Tensor& x) { return x.nan_to_num(0, 0, 0).norm().item<double>(); };
  return norm(a - b) / (norm(b) + 1e-4);
}

void check_draws(at::Device device) {
  const Stream stream{3, RowLayout{1, 1}};
  const at::Tensor x = at::arange(1, 3 * 2 * 37 + 1, at::kFloat).view({3, 2, 37});
  for (const uint32_t stratum : {0, 16}) {
    const Tile host{at::kCPU, 2, 21, 5, 11, at::tensor({int64_t{4}, int64_t{3'000'000'000}})};
    Tile there = host;
    there.device = device;
    there.row_ids = host.row_ids.to(device);
    Drop drop = plain_drop(0.3);
    drop.stratum = stratum;
    const at::Tensor repeated = x.repeat_interleave(host.n_samples, 1);
    const at::Tensor factors =
        apply_dropout(at::ones_like(repeated, at::kDouble), stream, drop, host);
    drop.input_is_shared = true;
    if (!at::allclose(apply_dropout(x.to(device), stream, drop, there).cpu().to(at::kDouble),
                      repeated * factors) ||
        !draw_uniform(repeated.to(device), stream, there)
             .cpu()
             .equal(draw_uniform(repeated, stream, host))) {
      fail("the draws on {} differ from the reference, so its samples can't be trusted",
           device.str());
    }
  }
}

void check_plan(const Plan& plan, const Tensors& examples, at::Device device, uint64_t seed) {
  const int64_t n_plain = plan.plain_batch.value_or(2);
  const int64_t n_rows = plan.padded(std::max<int64_t>(n_plain, 2));
  const Tensors rows = take_rows(pad_rows(examples, n_rows), {0, n_rows});
  const at::Tensor ids = at::arange(n_rows, at::device(device).dtype(at::kLong));
  const Tile tile{device, n_rows, plan.takes_one_sample ? 1 : 2, 7, seed, ids};
  const Tensors planned = plan.sampled.run(plan.shared.run(rows, {device, n_rows}), tile);

  const Range checked{n_rows - n_plain, n_rows};
  const Tile last_sample{
      device, n_plain, 1, tile.first_sample + tile.n_samples - 1, seed, take_rows(ids, checked)};
  const Tensors plain = plan.plain.run(clone(take_rows(rows, checked)), last_sample);
  for (size_t i = 0; i < plain.size(); ++i) {
    const PlannedOutput& output =
        i < plan.outputs.size() ? plan.outputs[i] : plan.added_outputs[i - plan.outputs.size()];
    const at::Tensor actual =
        take_rows(planned[i].unflatten(0, {n_rows, tile.n_samples}).select(1, -1), checked);
    const double error = relative_distance(
        actual, n_plain == 1 ? plain[i] : output.layout.to_rows(plain[i], n_plain));
    if (error > (plan.has_half_precision ? 0.1 : 2e-3)) {
      fail(
          "the planned program differs from the plain model by {:.2g}% in the output {}, so its "
          "results can't be trusted. Saving the model with dropcast.export may help; please "
          "report it either way",
          100 * error, output.name);
    }
  }
}

}  // namespace dropcast
