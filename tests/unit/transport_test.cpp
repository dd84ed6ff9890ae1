// These run on two ranks.

#include <gtest/gtest.h>

#include "cluster/transport.h"
#include "dropcast/dropcast.h"

namespace dropcast {
namespace {

TEST(OnRanks, TransfersOverTwoGibibytesArrive) {
  const Group group = Group::copy_of(MPI_COMM_WORLD);
  const auto transport = make_mpi_transport(group);
  constexpr int64_t kWords = (int64_t{1} << 28) + 3;
  const at::Tensor spots = at::tensor({int64_t{0}, kWords / 2, kWords - 4, kWords - 1});
  const auto sample = [&](const at::Tensor& words) { return words.index_select(-1, spots); };
  const at::Tensor mine = at::arange(group.rank(), kWords + group.rank(), at::kLong);
  EXPECT_TRUE(
      sample(transport->all_gather(mine)).equal(spots + at::arange(group.size()).unsqueeze(1)));
  transport->broadcast(mine);
  EXPECT_TRUE(sample(mine).equal(spots));
  if (group.rank() == 1) send(group, 0, mine.neg_());
  if (group.rank() == 0 && group.size() > 1) {
    EXPECT_TRUE(sample(receive(group, 1, {kWords}, at::kLong)).equal(-spots));
  }
}

TEST(OnRanks, AnErrorIsThrownOnEveryRank) {
  EXPECT_THROW(run({}, MPI_Comm_c2f(MPI_COMM_WORLD)), InputError);
}

}  // namespace
}  // namespace dropcast
