#include "plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <random>

#include "kernels/attention.h"
#include "kernels/chain_steps.h"
#include "kernels/strips.h"
#include "model/graph_text.h"
#include "net.h"
#include "sampler/self_check.h"

namespace dropcast {
namespace {

/// The rewritten plan against the plain graph, sample by sample, on the same masks.
void expect_rewrite(const Net& net, const at::Tensor& rows, const std::string& op,
                    int64_t n_samples) {
  const Plan plan = net.plan(rows);
  const Program reference = net.analysis(rows).reference;
  EXPECT_THAT(to_text(plan.shared.graph()) + to_text(plan.sampled.graph()), testing::HasSubstr(op));
  const int64_t n_rows = rows.size(0);
  Tile tile{
      at::kCPU, n_rows, n_samples, 5, 9, at::arange(n_rows), false, n_samples % 2 == 0 ? 32U : 0U};
  const at::Tensor planned = plan.run({rows}, tile)[0];
  tile.n_samples = 1;
  for (int64_t i = 0; i < n_samples; ++i, ++tile.first_sample) {
    ASSERT_LT(relative_distance(planned.unflatten(0, {n_rows, -1}).select(1, i),
                                reference.run({rows}, tile)[0]),
              2e-5)
        << op << ", sample " << i;
  }
}

TEST(Rewrites, KeepTheSamplesOnEveryInstructionSet) {
  at::manual_seed(0);
  std::mt19937 chance(2);
  const auto size = [&](int64_t most) { return 1 + static_cast<int64_t>(chance() % most); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 6; ++trial) {
      const int64_t a = size(200);
      const int64_t b = size(200);
      const int64_t c = 3 + size(40);
      const int64_t d = 15 + size(40);
      expect_rewrite(
          Net().drop().then("relu").linear(a, b).norm(b).then("relu").drop().linear(b, c),
          at::randn({3, a}), "masked_linear", size(140));
      expect_rewrite(Net()
                         .conv(2, c, 3)
                         .drop("feature_dropout")
                         .pool(2, 2, 0)
                         .then("relu")
                         .conv(c, d, size(3), size(2), size(2) - 1)
                         .then("relu"),
                     at::randn({2, 2, 11, 14}), "channel_mix", size(70));
      expect_rewrite(Net()
                         .conv(1, c, 3)
                         .norm(c)
                         .drop()
                         .pool(3, size(2), 1)
                         .then("relu")
                         .flatten()
                         .drop()
                         .then("tanh"),
                     at::randn({2, 1, 9, 12}), "cpu_max_pool", size(9));
      expect_rewrite(Net().conv(1, c, 1).skip_dropout().conv(2 * c, d, 3).norm(d),
                     at::randn({2, 1, 6, 5}), "add", size(9));
      expect_rewrite(Net().drop().conv(d, c + 16, 3, 2).then("relu"),
                     at::randn({2, d, 7 + size(9), 7 + size(9)}), "cpu_convolution", size(9));
      expect_rewrite(Net().drop().conv(d, 7 + size(8), 3, 2).then("relu"),
                     at::randn({2, d, 7 + size(9), 17 + size(9)}), "convolve_lines", size(9));
      expect_rewrite(
          Net().drop().conv(d, c + 16, trial % 2 == 0 ? 3 : 5, 1, size(3) - 1).then("relu"),
          at::randn({2, d, 11 + size(9), 11 + size(9)}), "winograd", size(9));
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

// Float64 takes ATen's path, and float32 the vector code.
TEST(Rewrites, AttentionIsTheSameOnEveryInstructionSet) {
  at::manual_seed(0);
  std::mt19937 chance(5);
  const auto size = [&](int64_t most) { return 1 + static_cast<int64_t>(chance() % most); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 40; ++trial) {
      const Tile tile{at::kCPU, 2, size(40), size(40), chance(), at::arange(2) * 7};
      const Stream stream{4, Layout{size(2) - 1, size(2)}};
      const auto matrices = [&, other = size(2), inner = size(2)](int64_t height, int64_t width) {
        Shape shape{other, other, height, width};
        shape[stream.layout->axis] = stream.layout->before * tile.batch_size() * inner;
        return at::randn(shape) * 2;
      };
      const int64_t n_queries = size(trial % 4 == 0 ? 110 : 9);
      const int64_t n_keys = size(70);
      const int64_t width = size(20);
      const Tensors given{matrices(n_queries, width), matrices(n_keys, width),
                          matrices(n_keys, size(20))};
      const std::array<c10::IValue, 5> masks{c10::IValue(), at::rand({n_queries, n_keys}) < 0.3,
                                             matrices(1, n_keys), at::rand({n_queries, 1}) < 0.7,
                                             matrices(n_queries, n_keys)};
      Drop drop = plain_drop(0.3);
      drop.stratum = trial % 3 * 8;
      const auto run = [&](at::ScalarType dtype) {
        return attend({given[0].to(dtype),
                       given[1].to(dtype),
                       given[2].to(dtype),
                       masks.at(trial % 5),
                       0.0,
                       trial % 8 < 3,
                       {},
                       false},
                      stream, drop, tile);
      };
      EXPECT_LT(relative_distance(run(at::kFloat), run(at::kDouble)), 1e-5)
          << hwy::TargetName(target) << ", trial " << trial;
      given[1].view(-1)[0] = NAN;
      EXPECT_TRUE(run(at::kFloat).isnan().any().item<bool>());
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Products, AreATensOnEveryInstructionSet) {
  at::manual_seed(0);
  std::mt19937 chance(3);
  const auto size = [&](int64_t most) { return 1 + static_cast<int64_t>(chance() % most); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 200; ++trial) {
      const at::Tensor weight = at::randn({size(150), size(20)});
      const at::Tensor bias = at::randn({weight.size(0)});
      const at::Tensor left = at::randn({size(30), weight.size(1)});
      left[0][0] = NAN;
      // The last column must stay as it is.
      const at::Tensor output = at::zeros({left.size(0), weight.size(0) + 1});
      multiply_strips({.n_rows = left.size(0),
                       .n_columns = weight.size(0),
                       .left = left.const_data_ptr<float>(),
                       .left_stride = left.size(1),
                       .output = output.data_ptr<float>(),
                       .output_stride = output.size(1),
                       .bias = bias.const_data_ptr<float>(),
                       .low = -1,
                       .high = 2},
                      prepare_strips(weight));
      const at::Tensor expected = at::linear(left, weight, bias).clamp(-1, 2);
      ASSERT_TRUE(at::allclose(output, at::constant_pad_nd(expected, {0, 1}), 0, 1e-5, true));
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Functions, LevelOffExactlyOnEveryInstructionSet) {
  const at::Tensor x = at::cat({at::linspace(-12, 12, 100'001), at::logspace(-30, 38, 999),
                                -at::logspace(-30, 38, 999), at::full({1}, NAN)});
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    const auto apply = [&](StepKind kind) {
      const at::Tensor values = x.clone();
      apply_step({kind}, values.data_ptr<float>(), values.numel());
      return values.to(at::kDouble);
    };
    EXPECT_TRUE(at::allclose(apply(StepKind::kTanh), x.to(at::kDouble).tanh(), 5e-7, 0, true));
    EXPECT_FALSE((apply(StepKind::kTanh).abs() > 1).any().item<bool>());
    EXPECT_TRUE(
        at::allclose(apply(StepKind::kGelu), at::gelu(x.to(at::kDouble)), 5e-7, 2e-6, true));
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Rewrites, PassANanOn) {
  at::Tensor rows = at::randn({2, 16, 12, 12});
  const Plan plan = Net()
                        .conv(16, 32, 3)
                        .then("relu")
                        .pool(2, 2, 0)
                        .flatten()
                        .drop()
                        .linear(800, 40)
                        .then("relu")
                        .plan(rows);
  rows[1][0][5][5] = NAN;
  const at::Tensor output = plan.sampled.run(plan.shared.run({rows}, {at::kCPU, 2}),
                                             {at::kCPU, 2, 1, 0, 0, at::arange(2)})[0];
  EXPECT_EQ(first_flagged_row(output.isnan()), 1);
}

TEST(Split, SharesAllThatNoDrawFeeds) {
  const Plan plan =
      Net().linear(4, 300).then("tanh").drop("alpha_dropout").then("sin").plan(at::randn({2, 4}));
  EXPECT_EQ(plan.shared.graph().nodes.size(), 2);
  EXPECT_EQ(plan.sampled.graph().nodes.size(), 2);
  EXPECT_EQ(plan.shared_cost.flops, 2 * 4 * 300 + 300);
}

}  // namespace
}  // namespace dropcast
