// The GPU's kernels at awkward sizes, against ATen on the host.

#include "chance.h"
#include "kernels/attention.h"
#include "kernels/fused_attention.h"
#include "kernels/gpu_layers.h"
#include "sampler/moments.h"
#include "sampler/self_check.h"

namespace dropcast {
namespace {

using GpuKernels = OnGpu;

TEST_F(GpuKernels, PlainMasksAreTheHosts) {
  Chance chance(1);
  for (int trial = 0; trial < 15; ++trial) {
    const Tile tile = chance.tile(13);
    const Stream stream{2, Layout{}};
    const at::Tensor x = at::randn({tile.batch_size(), 5, chance.size(257)});
    const at::Tensor masked =
        apply_dropout(x.to(gpu, at::kHalf), stream, plain_drop(0.3), moved(tile, gpu, true));
    EXPECT_LT(relative_distance(masked.cpu(), apply_dropout(x, stream, plain_drop(0.3), tile)),
              1e-3);
  }
}

TEST_F(GpuKernels, AttentionIsATens) {
  Chance chance(5);
  for (int trial = 0; trial < 45; ++trial) {
    const Tile tile = chance.tile(trial % 5 == 0 ? 9 : 1);
    const Stream stream{4, Layout{chance.size(3) == 1 ? 1 : 0, chance.size(2)}};
    const at::ScalarType dtype = std::array{at::kFloat, at::kHalf, at::kBFloat16}.at(trial % 3);
    Shape batch{chance.size(2), 2};
    batch[stream.layout->axis] = stream.layout->before * tile.batch_size();
    const auto matrices = [&](int64_t height, int64_t width, int64_t n_heads) {
      return (at::randn({batch[0], height, n_heads, width}) * 1.5).to(dtype).transpose(1, 2);
    };
    const int64_t longest = tile.n_samples > 1 ? 9 : 140;
    const int64_t n_queries = chance.size(chance.flag() ? longest : 5);
    const int64_t n_keys = chance.pick<int64_t>({chance.size(longest), chance.size(9), 64});
    const int64_t width = chance.pick<int64_t>({32, 64, 80, 128, chance.size(128)});
    const int64_t n_heads = stream.layout->axis == 0 && chance.flag() ? 1 : batch[1];
    const Tensors given{matrices(n_queries, width, batch[1]), matrices(n_keys, width, n_heads),
                        matrices(n_keys, chance.flag() ? width : chance.size(40), n_heads)};
    const at::Tensor mask =
        chance.pick<at::Tensor>({{},
                                 at::rand({n_queries, n_keys}) < 0.3,
                                 at::rand({n_queries, 1}) < 0.7,
                                 at::arange(n_keys) < at::randint(n_keys + 1, {batch[0], 1, 1, 1}),
                                 matrices(1, n_keys, 1),
                                 matrices(n_queries, n_keys, batch[1])});
    Drop drop = plain_drop(0.3);
    drop.stratum = chance.pick({0, 0, 16});
    FusedAttention attention{given[0].to(gpu), given[1].to(gpu), given[2].to(gpu)};
    if (mask.defined())
      (mask.dtype() == at::kBool ? attention.flags : attention.bias) = mask.to(gpu);
    attention.is_causal = chance.size(3) == 1;
    attention.scale = 0.125F;
    attention.stream = stream;
    attention.drop = drop;
    const at::Tensor expected =
        attend({given[0].to(at::kDouble), given[1], given[2].to(at::kDouble),
                mask.defined() ? mask : c10::IValue(), 0.0, attention.is_causal, 0.125, false},
               stream, drop, tile);
    EXPECT_LT(
        relative_distance(attend_fused(attention, moved(tile, gpu, chance.flag())).cpu(), expected),
        (std::array{2e-5, 6e-4, 5e-3}.at(trial % 3)))
        << "trial " << trial;
  }
}

TEST_F(GpuKernels, AttentionFillsHiddenScoresAndNotesAnOverflow) {
  const at::Tensor x = at::randn({1, 70, 8});
  const at::Tensor hidden = at::rand({70, 70}) < 0.5;
  hidden[3] = true;
  hidden.narrow(1, 64, 6).fill_(true);
  Tile tile{gpu, 1};
  tile.overflow = at::zeros({1}, at::kInt).to(gpu);
  const auto attend_to = [&](const at::Tensor& keys, float hidden_score) {
    const at::Tensor there = x.to(gpu, keys.scalar_type());
    return attend_fused({.query = there,
                         .key = keys.to(gpu),
                         .value = there,
                         .flags = hidden.to(gpu),
                         .flags_hide = true,
                         .hidden_score = hidden_score,
                         .blind_result = NAN,
                         .stream = {0, Layout{}}},
                        tile)
        .cpu();
  };
  for (const float score : {-INFINITY, -FLT_MAX, -1e4F, 0.5F}) {
    EXPECT_LT(relative_distance(attend_to(x, score),
                                x.matmul(x.mT()).masked_fill(hidden, score).softmax(-1).matmul(x)),
              5e-5);
  }
  const at::Tensor keys = x.to(at::kHalf);
  attend_to(keys, -1e4F);
  EXPECT_EQ(tile.overflow.item<int>(), 0);
  keys[0][69][7] = -INFINITY;
  attend_to(keys, -1e4F);
  EXPECT_EQ(tile.overflow.item<int>(), 1);
}

TEST_F(GpuKernels, GroupNormsAreATens) {
  Chance chance(6);
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t n_groups = chance.size(5);
    const int64_t n_channels = n_groups * chance.pick<int64_t>({1, 8, chance.size(70)});
    // A mean far from 0 would cancel in plain sums of squares.
    const at::Tensor x =
        (at::randn({chance.size(2), n_channels, 1 + chance.size(60), chance.size(50)}) + 100)
            .to(chance.pick({at::kFloat, at::kHalf}));
    const at::Tensor weights = at::randn({3, n_channels});
    const auto [scales, offsets] = group_norm_scales(
        x.to(gpu), weights[0].to(gpu), weights[1].to(gpu), weights[2].to(gpu), n_groups, 1e-5);
    const at::Tensor wide = x.to(at::kDouble);
    const at::Tensor expected =
        at::group_norm(wide + weights[0].view({-1, 1, 1}), n_groups, weights[1].to(at::kDouble),
                       weights[2].to(at::kDouble));
    EXPECT_LT(relative_distance(wide * scales.cpu() + offsets.cpu(), expected), 2e-5) << trial;
  }
}

TEST_F(GpuKernels, StatisticsAreATens) {
  Chance chance(4);
  for (int trial = 0; trial < 30; ++trial) {
    const ClassLayout layout{chance.size(chance.pick({2, 33})),
                             1 + chance.size(chance.pick({5, 70})), chance.flag(), chance.flag()};
    const int64_t axis = layout.has_classes_first ? 2 : 3;
    // Whole numbers tie. The classes lie last in memory or not, with or without a gap.
    at::Tensor x = (at::randn({2, chance.size(70), layout.n_units, layout.n_classes + 3}) * 2)
                       .round()
                       .to(gpu)
                       .narrow(3, 0, layout.n_classes)
                       .movedim(3, axis);
    if (chance.flag()) x = x.contiguous();
    const at::Tensor p = x.cpu().to(at::kDouble).softmax(axis);
    Tensors parts{p.flatten(2), at::special_entr(p).sum(axis)};
    if (layout.has_votes)
      parts.push_back(at::zeros_like(p).scatter_(axis, x.cpu().argmax(axis, true), 1).flatten(2));
    EXPECT_TRUE(at::allclose(Moments::of_softmax(x, layout).values.cpu(),
                             Moments::of(at::cat(parts, 2)).values, 1e-5, 1e-6))
        << "trial " << trial;
  }
}

TEST_F(GpuKernels, StatisticsPassANanOn) {
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const at::Tensor x = at::tensor({-INFINITY, bad, -INFINITY}).view({1, 1, 3});
    EXPECT_TRUE(Moments::of_softmax(x.to(gpu), {1, 3}).mean().cpu().isnan().all().item<bool>());
  }
}

TEST(Kernels, SoftmaxFeaturesAreATens) {
  Chance chance(7);
  for (int trial = 0; trial < 60; ++trial) {
    const ClassLayout layout{chance.size(chance.pick({2, 33})),
                             1 + chance.size(chance.pick({5, 127})), chance.flag(), chance.flag()};
    const int64_t axis = layout.has_classes_first ? 2 : 3;
    at::Tensor x = (at::randn({2, chance.size(70), layout.n_units, layout.n_classes}) *
                    chance.pick({1, 4, 100}))
                       .round();
    x[0].select(2, 1).fill_(-INFINITY);
    x = chance.flag() ? x.movedim(3, axis) : x.movedim(3, axis).contiguous();
    const at::Tensor p = x.to(at::kDouble).softmax(axis);
    Tensors parts{p.flatten(2), at::special_entr(p).sum(axis)};
    if (layout.has_votes)
      parts.push_back(at::zeros_like(p).scatter_(axis, x.argmax(axis, true), 1).flatten(2));
    EXPECT_TRUE(
        at::allclose(softmax_features(x, layout).to(at::kDouble), at::cat(parts, 2), 3e-6, 1e-14))
        << "trial " << trial;
  }
  for (const float bad : {NAN, INFINITY, -INFINITY}) {
    const at::Tensor x = at::tensor({-INFINITY, bad, -INFINITY}).view({1, 1, 3});
    EXPECT_TRUE(softmax_features(x, {1, 3}).narrow(2, 0, 3).isnan().any().item<bool>());
  }
}

TEST(Kernels, IndexBeyondTwoToThe31) {
  constexpr int64_t kLength = 70'001;
  const int64_t first_sample = 4'000'000'005;
  const Draw draw{{},
                  1,
                  1,
                  4,
                  kLength * kLength,
                  0,
                  nullptr,
                  {2, {kLength, kLength}, {axis_step(1), 1}},
                  &first_sample};
  const Item line = find_item(draw, draw.n_items() - kLength);
  EXPECT_EQ(line.counter, (Words{0, kLength - 1, kEveryRow, 500'000'001}));
  EXPECT_EQ(line.offset + (line.end - 1) * draw.n_inner + kLength, 4 * kLength * kLength);
}

TEST(Kernels, DivideByMultiplying) {
  Chance chance(8);
  for (int trial = 0; trial < 20'000; ++trial) {
    const int64_t divisor = chance.size(kMostIndex >> trial % 31);
    const int64_t multiple = kMostIndex / divisor * divisor;
    for (const int64_t n :
         {int64_t{0}, divisor, multiple - 1, multiple, kMostIndex, chance.size(kMostIndex)})
      ASSERT_EQ(Divisor::of(divisor).quotient(n), n / divisor) << n << " by " << divisor;
  }
}

}  // namespace
}  // namespace dropcast
