// The GPU's kernels, run by the host, with threads in the place of a warp's lanes.

#include <gtest/gtest.h>

#include <barrier>
#include <random>
#include <thread>

#include "random/mask.h"
#include "random/softmax_drop.h"
#include "sampler/moments.h"

namespace dropcast {
namespace {

struct Threads {
  static constexpr int kSize = 8;
  int lane;
  std::barrier<>* meeting;
  std::array<double, kSize>* posts;

  template <typename T>
  T exchange(T value, int distance) const {
    (*posts)[lane] = static_cast<double>(value);
    meeting->arrive_and_wait();
    value = static_cast<T>((*posts)[lane ^ distance]);
    meeting->arrive_and_wait();
    return value;
  }
};

template <typename Work>
void run_as_team(int64_t n_items, const Work& work) {
  std::barrier meeting(Threads::kSize);
  std::array<double, Threads::kSize> posts{};
  std::array<std::jthread, Threads::kSize> lanes;
  for (int lane = 0; lane < Threads::kSize; ++lane) {
    lanes[lane] = std::jthread([&, lane] {
      for (int64_t item = 0; item < n_items; ++item) work(Threads{lane, &meeting, &posts}, item);
    });
  }
}

TEST(Kernels, SoftmaxWithDropoutIsATensAtAwkwardSizes) {
  std::mt19937 chance(3);
  const auto size = [&](int64_t most) { return 1 + static_cast<int64_t>(chance() % most); };
  for (int trial = 0; trial < 20; ++trial) {
    const Tile tile{at::kCPU, 2, size(11), size(40), chance(), at::arange(2) * 1'000'000'007};
    const Stream stream{1, Layout{trial % 2, size(2)}, false, axis_step(1) * size(99)};
    Shape shape{size(2), size(2), size(21)};
    shape[stream.layout->axis] = stream.layout->before * tile.batch_size();
    at::Tensor x = at::randn(shape) * 30;
    x.masked_fill_(at::rand(shape) < 0.3, -INFINITY)[0][0] = -INFINITY;
    Drop drop = plain_drop(0.4);
    drop.stratum = trial % 3 * 8;
    const at::Tensor expected = apply_dropout(x.softmax(-1).nan_to_num(), stream, drop, tile);

    Draw draw = describe_draw(stream, tile, x, false);
    if (trial % 4 < 2) draw.counter = &tile.first_sample, draw.first_sample = 3;
    const SoftmaxDrop<float> work{
        draw, drop, {shape[2], true}, x.const_data_ptr<float>(), x.data_ptr<float>()};
    run_as_team(work.n_items(), work);
    EXPECT_TRUE(at::allclose(x, expected, 1e-4, 1e-6)) << "trial " << trial;
  }
}

TEST(Kernels, SoftmaxWithStatisticsIsATensAtAwkwardSizes) {
  std::mt19937 chance(4);
  const auto size = [&](int64_t most) { return 1 + static_cast<int64_t>(chance() % most); };
  for (int trial = 0; trial < 20; ++trial) {
    const ClassLayout layout{size(2), 1 + size(20), size(3), trial % 2 == 0};
    // Whole numbers tie.
    const at::Tensor x =
        (at::randn({2, size(6), layout.n_before, layout.n_classes, layout.n_after}) * 2).round();
    const at::Tensor p = x.to(at::kDouble).softmax(3);
    Tensors parts{p.flatten(2), at::special_entr(p).sum(3).flatten(2)};
    if (layout.has_votes)
      parts.push_back(at::zeros_like(p).scatter_(3, x.argmax(3, true), 1).flatten(2));
    const at::Tensor pairs = at::full({2, layout.n_features(), 2}, NAN, at::kDouble);
    run_as_team(2 * layout.n_units(), SoftmaxMoments{layout, x.size(1), x.const_data_ptr<float>(),
                                                     pairs.data_ptr<double>()});
    EXPECT_TRUE(at::allclose(pairs, Moments::of(at::cat(parts, 2)).values, 1e-5, 1e-6))
        << "trial " << trial;
  }
}

TEST(Kernels, PassANanOn) {
  for (const float bad : {NAN, INFINITY}) {
    const at::Tensor x = at::tensor({-INFINITY, bad, -INFINITY});
    const at::Tensor pairs = at::zeros({7, 2}, at::kDouble);
    run_as_team(
        1, SoftmaxMoments{{1, 3, 1, true}, 1, x.const_data_ptr<float>(), pairs.data_ptr<double>()});
    EXPECT_TRUE(pairs[1][0].isnan().item<bool>());
    const Draw draw = describe_draw({}, {at::kCPU, 1}, x, false);
    run_as_team(
        1, SoftmaxDrop<float>{
               draw, plain_drop(0.5), {3, true}, x.const_data_ptr<float>(), x.data_ptr<float>()});
    EXPECT_TRUE(x[1].isnan().item<bool>());
  }
}

TEST(Kernels, IndexBeyondTwoToThe31) {
  constexpr int64_t kPixels = 300'000'007;
  const SoftmaxMoments work{{1, 19, kPixels}, 5};
  const SoftmaxMoments::Place last = work.place_of(9 * kPixels - 1);
  EXPECT_EQ(last.logit + (4 * 19 + 18) * kPixels, 9 * 5 * 19 * kPixels - 1);
  EXPECT_EQ(last.entropy, 9 * 20 * kPixels - 1);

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
  const Item line =
      find_item(draw, (SoftmaxDrop<float>{draw, {}, {kLength}}.n_items() - 1) * kLength);
  EXPECT_EQ(line.counter, (Words{0, kLength - 1, kEveryRow, 500'000'001}));
  EXPECT_EQ(line.offset + (line.end - 1) * draw.n_inner + kLength, 4 * kLength * kLength);
}

TEST(Kernels, ALaunchGivesEachItemToOneTeam) {
  for (const int team_size : {1, 32}) {
    for (const int64_t n_items : {0L, 1L, 255L, 256L, 257L, 5'000'000'011L}) {
      const LaunchShape shape{n_items, team_size};
      // The teams start at 0 to stride - 1, with no gap between blocks.
      const auto last_block = static_cast<uint32_t>(shape.n_blocks() - 1);
      EXPECT_EQ(shape.first_item(0, team_size - 1), 0);
      EXPECT_EQ(shape.first_item(0, LaunchShape::kBlockThreads - 1) + 1, shape.first_item(1, 0));
      EXPECT_EQ(shape.first_item(last_block, LaunchShape::kBlockThreads - 1) + 1, shape.stride());
    }
  }
}

}  // namespace
}  // namespace dropcast
