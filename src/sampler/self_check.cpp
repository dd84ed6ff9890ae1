#include "sampler/self_check.h"

#include "gpu/gpu.h"
#include "support/errors.h"

namespace dropcast {

namespace {

void expect_same(const at::Tensor& actual, const at::Tensor& expected, std::string_view what,
                 double relative = 1e-4, double absolute = 1e-5) {
  if (at::allclose(actual.cpu().to(at::kDouble), expected.to(at::kDouble), relative, absolute))
    return;
  fail("{} on {} differ from the reference, so its samples can't be trusted", what,
       actual.device().str());
}

/// The sizes fill no vector and no block, and a row's id does not fit 31 bits.
void check_draws(at::Device device, uint32_t stratum) {
  const Stream stream{3, Layout{1, 1}};
  const at::Tensor x = at::arange(1, 3 * 2 * 37 + 1, at::kFloat).sin().view({3, 2, 37});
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
  expect_same(apply_dropout(x.to(device), stream, drop, there), repeated * factors, "the masks",
              1e-5, 1e-8);
  expect_same(draw_uniform(repeated.to(device), stream, there),
              draw_uniform(repeated, stream, host), "the uniform draws", 0, 0);
}

}  // namespace

double relative_distance(const at::Tensor& actual, const at::Tensor& expected) {
  const at::Tensor a = actual.to(at::kDouble).flatten();
  const at::Tensor b = expected.to(at::kDouble).flatten();
  if (a.sizes() != b.sizes() || !a.isfinite().equal(b.isfinite())) return 1;
  const auto norm = [](const at::Tensor& x) { return x.nan_to_num(0, 0, 0).norm().item<double>(); };
  return norm(a - b) / (norm(b) + 1e-4);
}

void check_masks(at::Device device) {
  for (const uint32_t stratum : {0, 16}) check_draws(device, stratum);
}

bool can_replay(const Plan& plan, const Measure& measure, const Tensors& examples,
                const at::Tensor& labels, double tolerance) {
  const int64_t n_samples = plan.takes_one_sample ? 1 : 2;
  SamplerOptions options{examples[0].device(), 0, 0, {1, 1, 1, n_samples}};
  Sampler direct(plan, measure, options);
  options.tiling.replayed_items = n_samples;
  Sampler replaying(plan, measure, options);
  const at::Tensor ids = at::arange(examples[0].size(0), examples[0].options().dtype(at::kLong));
  const SharedRows rows = SharedRows{direct.run_shared(examples), ids, labels}.take(
      Range{0, 2}.overlap({0, ids.numel()}));
  const Range samples{7, 7 + (rows.size() == 1 ? 3 : 2) * n_samples};
  const Moments expected = direct.run_sampled(rows, samples);
  try {
    without_waiting([&] { direct.run_sampled(rows, samples); });
  } catch (const std::exception&) {
    return false;
  }
  const double error =
      relative_distance(replaying.run_sampled(rows, samples).values, expected.values);
  return replaying.n_replayed_tiles() > 0 && error < tolerance;
}

}  // namespace dropcast
