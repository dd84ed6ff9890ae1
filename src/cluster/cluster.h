#pragma once

#include <map>

#include "cluster/grid.h"
#include "cluster/placement.h"

namespace dropcast {

/// The ranks that take the same rows, and what joins their devices.
struct RowGroup {
  Group ranks;
  std::unique_ptr<Transport> transport;
  std::string why_not_nccl;

  bool is_led_here() const { return ranks.rank() == 0; }
};

/// The ranks, each on its device. It serves any number of jobs, one after another.
class Cluster {
 public:
  /// Collective. Of the settings it reads only the devices, threads, transport and timeout. It
  /// sets the calling thread's device, and ATen's threads. `world` must outlive it.
  Cluster(const World& world, Settings settings);

  const World& world() const { return world_; }
  const std::vector<Placement>& placements() const { return placements_; }
  const Placement& placement() const { return placements_[world_.rank()]; }
  at::Device device() const { return placement().device(); }
  /// Makes the calling thread compute on this rank's device.
  void use_device() const;
  /// For a thread that moves data: the same, on a stream of its own.
  void use_device_for_transfers() const;

  /// Collective. This rank's, which is kept for later jobs.
  const RowGroup& row_group(const Grid& grid);

 private:
  const World& world_;
  Settings settings_;
  std::vector<Placement> placements_;
  std::map<int, std::unique_ptr<RowGroup>> row_groups_;  ///< By their size.
};

}  // namespace dropcast
