#include "cluster/placement.h"

#include <sched.h>

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "cluster/nccl.h"
#include "support/environment.h"
#include "support/errors.h"

namespace dropcast {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpu, index, bus_id, uuid, name, total_bytes, generation)

namespace {

std::string affinity_mask() {
  cpu_set_t set;
  CPU_ZERO(&set);
  ::sched_getaffinity(0, sizeof set, &set);
  std::string mask(CPU_SETSIZE, '0');
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) mask[cpu] = CPU_ISSET(cpu, &set) ? '1' : '0';
  return mask;
}

int choose_threads(const World& world, const Settings& settings) {
  int64_t n_threads = count_threads(world.node().all_gather(affinity_mask()), world.node().rank());
  if (settings.threads > 0) return settings.threads;
  for (const char* limit : {"OMP_NUM_THREADS", "SLURM_CPUS_PER_TASK"}) {
    n_threads = std::clamp<int64_t>(environment_number(limit).value_or(n_threads), 1, n_threads);
  }
  return static_cast<int>(n_threads);
}

bool is_on_mig(const Placement& rank) {
  return rank.gpu && rank.gpu->name.find("MIG") != std::string::npos;
}

/// Why NCCL can't join these ranks, as far as is known before trying. Empty if it may.
std::string nccl_obstacle(const std::vector<Placement>& ranks) {
  if (!ranks[0].gpu) return "the ranks run on the CPU";
  // NCCL's own switches let it treat the ranks of one GPU as if they had one each.
  const bool allows_sharing =
      environment_number("NCCL_HOSTID") || environment_number("NCCL_MULTI_RANK_GPU_ENABLE") == 1;
  if (const auto pair = find_shared_gpu(ranks); pair && !allows_sharing) {
    return fmt::format("ranks {} and {} share a GPU", pair->first, pair->second);
  }
  return std::ranges::any_of(ranks, is_on_mig) ? "a rank runs on a MIG slice" : "";
}

/// Peers connect at the first collective, which is where isolated GPUs fail. The ranks compare
/// notes after each, since one that has failed would not come to the next.
void check_delivery(const World& world, const Group& group, Transport& nccl, at::Device device) {
  const at::Tensor all = at::arange(group.size() * 257, at::kLong).view({group.size(), -1});
  const auto expect = [](const at::Tensor& arrived, const at::Tensor& sent) {
    if (!arrived.cpu().equal(sent)) fail("NCCL delivered damaged data");
  };
  at::Tensor mine;
  world.together([&] { mine = all[group.rank()].to(device); });
  world.together([&] { expect(nccl.all_gather(mine), all); });
  world.together([&] {
    nccl.broadcast(mine);
    expect(mine, all[0]);
  });
}

}  // namespace

std::optional<Gpu> choose_gpu(std::vector<Gpu> visible, int local_rank, int n_local_ranks,
                              const Settings& settings) {
  const std::vector<int>& wanted = settings.devices;
  if (settings.device == "cpu") return std::nullopt;
  if (visible.empty()) {
    if (settings.device == "auto" && wanted.empty()) return std::nullopt;
    refuse("{} needs a GPU, and {}", wanted.empty() ? "--device cuda" : "--devices",
           gpu_versions().empty()
               ? "this build has no CUDA. Build with launch/setup.sh --cuda"
               : "none is visible. Check CUDA_VISIBLE_DEVICES and the allocation");
  }
  std::ranges::stable_sort(visible, {}, &Gpu::bus_id);
  if (wanted.empty()) return visible[local_rank % visible.size()];
  if (std::ssize(wanted) < n_local_ranks) {
    refuse("--devices lists {} GPUs for the {} ranks of this node", wanted.size(), n_local_ranks);
  }
  if (std::ranges::max(wanted) >= std::ssize(visible)) {
    refuse("--devices asks for GPU {}, but {} are visible, numbered from 0",
           std::ranges::max(wanted), visible.size());
  }
  return visible[wanted[local_rank]];
}

int count_threads(const std::vector<std::string>& masks, int local_rank) {
  double share = 0;
  for (size_t cpu = 0; cpu < masks[local_rank].size(); ++cpu) {
    const auto n_users =
        std::ranges::count_if(masks, [&](const std::string& mask) { return mask[cpu] == '1'; });
    if (masks[local_rank][cpu] == '1') share += 1.0 / static_cast<double>(n_users);
  }
  return std::max(1, static_cast<int>(share + 1e-6));
}

std::optional<std::pair<int, int>> find_shared_gpu(const std::vector<Placement>& ranks) {
  std::map<std::string, int> owners;
  for (int rank = 0; rank < std::ssize(ranks); ++rank) {
    const auto& gpu = ranks[rank].gpu;
    if (!gpu) continue;
    const auto [owner, is_first] = owners.emplace(ranks[rank].host + " " + gpu->uuid, rank);
    if (!is_first) return std::pair(owner->second, rank);
  }
  return std::nullopt;
}

int64_t least_gpu_bytes(const std::vector<Placement>& ranks) {
  std::map<std::string, int64_t> n_users;
  int64_t least = 0;
  for (const Placement& rank : ranks) {
    if (!rank.gpu) continue;
    const int64_t share = rank.gpu->total_bytes / ++n_users[rank.host + " " + rank.gpu->uuid];
    if (least == 0 || share < least) least = share;
  }
  return least;
}

void check_placements(const std::vector<Placement>& ranks, const Settings& settings) {
  const auto has_gpu = [](const Placement& rank) { return rank.gpu.has_value(); };
  const auto without = std::ranges::find_if_not(ranks, has_gpu);
  if (without != ranks.end() && std::ranges::any_of(ranks, has_gpu)) {
    refuse(
        "rank {} on {} sees no GPU, while other ranks do. Ask for GPUs on every node "
        "(--gpus-per-node), or use --device cpu",
        without - ranks.begin(), without->host);
  }
  const std::set<int> distinct(settings.devices.begin(), settings.devices.end());
  const auto pair = find_shared_gpu(ranks);
  if (pair && distinct.size() == settings.devices.size()) {
    refuse(
        "ranks {} and {} on {} were given the same GPU. {}. To share one on purpose, list it "
        "twice: --devices 0,0",
        pair->first, pair->second, ranks[pair->first].host,
        is_on_mig(ranks[pair->first])
            ? "Before driver R570 a process sees only one MIG slice, so give each rank its own, "
              "under Slurm with srun and --gpus-per-task=1"
            : "Start one rank for each GPU, and under Slurm use --gpus-per-node rather than "
              "--gpus-per-task");
  }
}

std::vector<Placement> place_ranks(const World& world, const Settings& settings) {
  nlohmann::json mine = {{"local_rank", world.node().rank()},
                         {"threads", choose_threads(world, settings)}};
  world.together([&] {
    const auto visible = settings.device == "cpu" ? std::vector<Gpu>() : list_gpus();
    if (const auto gpu = choose_gpu(visible, world.node().rank(), world.node().size(), settings)) {
      mine["gpu"] = *gpu;
    }
  });
  std::vector<Placement> ranks;
  for (const std::string& text : world.all().all_gather(mine.dump())) {
    const auto entry = nlohmann::json::parse(text);
    ranks.push_back({world.host(static_cast<int>(ranks.size())), entry["local_rank"], std::nullopt,
                     entry["threads"]});
    if (entry.contains("gpu")) ranks.back().gpu = entry["gpu"].get<Gpu>();
  }
  check_placements(ranks, settings);
  return ranks;
}

std::unique_ptr<Transport> choose_transport(const World& world, const Group& group,
                                            const std::vector<Placement>& ranks,
                                            const Settings& settings, std::string& reason) {
  const bool needs_nccl = settings.transport == "nccl";
  if (!needs_nccl && (settings.transport == "mpi" || !ranks[0].gpu))
    return make_mpi_transport(group);
  reason = nccl_obstacle(ranks);
  if (reason.empty()) {
    std::unique_ptr<Transport> nccl;
    try {
      world.together([&] { nccl = make_nccl_transport(group, settings.timeout_s); });
      check_delivery(world, group, *nccl, ranks[world.rank()].device());
      return nccl;
    } catch (const std::runtime_error& error) {
      reason = error.what();
    }
  }
  if (needs_nccl) refuse("--transport nccl can't be used: {}", reason);
  return make_mpi_transport(group);
}

}  // namespace dropcast
