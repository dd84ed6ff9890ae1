#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "cluster/grid.h"
#include "cluster/placement.h"
#include "dropcast/error.h"

namespace dropcast {
namespace {

/// CUDA numbers them fastest first, which is not the order on the bus.
const std::vector<Gpu> kNode = {
    {0, "0000:b1:00", "c"}, {1, "0000:17:00", "a"}, {2, "0000:65:00", "b"}};

std::string chosen(const std::vector<Gpu>& visible, int local_rank, int n_local_ranks,
                   std::vector<int> devices = {}) {
  Settings settings;
  settings.devices = std::move(devices);
  return choose_gpu(visible, local_rank, n_local_ranks, settings).value_or(Gpu{0, "", "cpu"}).uuid;
}

auto refuses(const std::string& cause) {
  return testing::ThrowsMessage<InputError>(testing::HasSubstr(cause));
}

TEST(Placement, TakesGpusInBusOrderByLocalRank) {
  EXPECT_EQ(chosen(kNode, 0, 3) + chosen(kNode, 1, 3) + chosen(kNode, 2, 3), "abc");
  EXPECT_EQ(chosen({kNode[2]}, 2, 3), "b");
  EXPECT_EQ(chosen({}, 1, 2), "cpu");
  EXPECT_EQ(chosen(kNode, 0, 2, {1, 2}) + chosen(kNode, 1, 2, {1, 2}), "bc");
  EXPECT_THAT([] { chosen(kNode, 0, 3, {1, 2}); }, refuses("2 GPUs for the 3 ranks"));
  EXPECT_THAT([] { chosen(kNode, 0, 1, {3}); }, refuses("asks for GPU 3"));
}

TEST(Placement, RefusesASharedGpuAndAGpuOnSomeRanksOnly) {
  const std::vector<Placement> shared = {
      {"one", 0, kNode[0]}, {"two", 0, kNode[0]}, {"two", 1, kNode[0]}};
  EXPECT_THAT([&] { check_placements(shared, {}); }, refuses("ranks 1 and 2 on two"));
  Settings on_purpose;
  on_purpose.devices = {0, 0};
  EXPECT_NO_THROW(check_placements(shared, on_purpose));
  EXPECT_THAT([] { check_placements({{"one", 0, kNode[0]}, {"two", 0, std::nullopt}}, {}); },
              refuses("rank 1 on two sees no GPU"));
}

TEST(Placement, AdvisesATaskForEachMigSlice) {
  const Placement rank{"node", 0, Gpu{0, "bus", "uuid", "NVIDIA H100 MIG 1g.10gb"}};
  EXPECT_THAT([&] { check_placements({rank, rank}, {}); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("--gpus-per-task=1")));
}

TEST(Placement, DividesTheCoresThatRanksShare) {
  EXPECT_EQ(count_threads({"111111", "111111", "111111"}, 1), 2);
  EXPECT_EQ(count_threads({"111100", "000011"}, 0), 4);
  EXPECT_EQ(count_threads({"10", "10", "10"}, 2), 1);
}

TEST(Grid, GivesEachRowAndSampleToExactlyOneRank) {
  for (int n_ranks = 1; n_ranks <= 12; ++n_ranks) {
    for (const int64_t n_samples : {1, 2, 5, 7, 30, 67}) {
      const Grid grid = Grid::of(n_ranks, n_samples, n_samples == 7, n_samples == 67 ? 8 : 1);
      const Range rows{3, 23};
      std::vector<int> counts(rows.size() * n_samples);
      for (int64_t turn = 0; turn < n_ranks * grid.n_steps(rows, 3); ++turn) {
        const int rank = static_cast<int>(turn % n_ranks);
        const Range batch =
            grid.batch(rows, 3, turn / n_ranks, grid.row_group(rank)).from(rows.begin);
        const Range samples = grid.samples(rank, 0);
        EXPECT_FALSE(samples.empty());
        for (int64_t i = 0; i < batch.size() * samples.size(); ++i) {
          ++counts[(batch.begin + i / samples.size()) * n_samples + samples.begin +
                   i % samples.size()];
        }
      }
      EXPECT_THAT(counts, testing::Each(1)) << n_ranks << " ranks, " << n_samples << " samples";
    }
  }
}

}  // namespace
}  // namespace dropcast
