#include "cluster/cluster.h"

#include <ATen/Parallel.h>

namespace dropcast {

Cluster::Cluster(const World& world, Settings settings)
    : world_(world), settings_(std::move(settings)), placements_(place_ranks(world, settings_)) {
  world.together([&] {
    use_device();
    at::set_num_threads(placement().n_threads);
  });
}

void Cluster::use_device() const {
  if (!device().is_cpu()) use_gpu(device());
}

void Cluster::use_device_for_transfers() const {
  use_device();
  if (!device().is_cpu()) use_transfer_stream();
}

const RowGroup& Cluster::row_group(const Grid& grid) {
  std::unique_ptr<RowGroup>& kept = row_groups_[grid.group_size];
  if (kept) return *kept;
  auto group = std::make_unique<RowGroup>(world_.all().split(grid.row_group(world_.rank())));
  group->transport =
      choose_transport(world_, group->ranks, placements_, settings_, group->why_not_nccl);
  kept = std::move(group);
  return *kept;
}

}  // namespace dropcast
