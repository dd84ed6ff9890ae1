#include <gtest/gtest.h>
#include <hwy/targets.h>

#include <random>

#include "random/drop_vector.h"
#include "random/mask.h"

namespace dropcast {
namespace {

// The known answers that Random123 publishes for philox4x32-10.
TEST(Philox, MatchesThePublishedAnswers) {
  constexpr uint32_t kOnes = 0xffffffff;
  EXPECT_EQ(philox({}, {}), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(philox({kOnes, kOnes, kOnes, kOnes}, {kOnes, kOnes}),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(philox({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}, {0xa4093822, 0x299f31d0}),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

// Float64 takes the code that CUDA runs, an item at a time, and float32 the vector code.
TEST(Masks, AreTheSameOnEveryInstructionSetAtAwkwardSizes) {
  std::mt19937 chance(1);
  const auto pick = [&](int64_t n) { return static_cast<int64_t>(chance() % n); };
  for (const int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (int trial = 0; trial < 150; ++trial) {
      const int64_t n_rows = 1 + pick(3);
      const Tile tile{at::kCPU,  n_rows,   1 + pick(70),
                      pick(100), chance(), at::arange(n_rows) * 1'000'000'007};
      Drop drop = trial % 5 == 0 ? alpha_drop(0.2) : plain_drop(static_cast<double>(pick(11)) / 10);
      drop.input_is_shared = pick(2) == 0;
      drop.stratum = static_cast<uint32_t>(8 * pick(6));
      const Layout layout{pick(3), 1 + pick(2)};
      Shape shape{1 + pick(3), 1 + pick(4), 1 + pick(300)};
      shape[layout.axis] =
          (1 + pick(2)) * layout.before * (drop.input_is_shared ? n_rows : tile.batch_size());
      const at::Tensor x = at::rand(shape) + 1;
      const Stream stream{7, layout};
      EXPECT_TRUE(at::allclose(apply_dropout(x, stream, drop, tile).to(at::kDouble),
                               apply_dropout(x.to(at::kDouble), stream, drop, tile), 1e-5, 1e-6))
          << hwy::TargetName(target) << ", trial " << trial;
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Masks, DoNotDependOnMemoryFormatOrPadding) {
  const Tile tile{at::kCPU, 2, 3, 6, 0, at::arange(2)};
  const auto masks = [&](const at::Tensor& x) {
    return apply_dropout(x, {0, Layout{}}, plain_drop(0.5), tile);
  };
  const at::Tensor x = at::ones({6, 5, 7, 9});
  EXPECT_TRUE(masks(x.contiguous(at::MemoryFormat::ChannelsLast)).equal(masks(x)));
  EXPECT_TRUE(masks(at::ones({6, 5, 4, 3})).equal(masks(x).narrow(2, 0, 4).narrow(3, 0, 3)));
}

TEST(Masks, IndexBeyondTwoToThe31) {
  constexpr int64_t kSide = 70'001;
  const std::array<int64_t, 3> rows = {5, 6, 4'000'000'000};
  const Draw draw{{},
                  1,
                  3,
                  20,
                  kSide * kSide,
                  12,
                  rows.data(),
                  {2, {kSide, kSide}, {axis_step(1), axis_step(0)}}};
  ASSERT_EQ(draw.n_items(), 9 * kSide * kSide);
  const Item last = find_item(draw, draw.n_items() - 1);
  EXPECT_EQ(last.counter, (Words{kSide - 1, kSide - 1, 4'000'000'000, 3}));
  EXPECT_EQ(last.offset + (last.end - 1) * draw.n_inner, 60 * kSide * kSide - 1);
  EXPECT_EQ(last.shared_offset, 3 * kSide * kSide - 1);
}

}  // namespace
}  // namespace dropcast
