#include "select/choice.h"

#include <queue>

#include "data/dataset.h"
#include "random/philox.h"
#include "select/batch_bald.h"
#include "tasks/scoring.h"

namespace dropcast {
namespace {

/// EPIG is what a row's label says about that of a target row that is picked at random.
void store_epig(const Pool& pool, ArrayStore* store) {
  constexpr int64_t kTargetValues = 4 << 20;
  const std::string name = kTargetPrefix + "samples";
  const int64_t n_targets = pool.from_root(store == nullptr ? 0 : (*store)[name].shape()[1]);
  const int64_t length = ceil_div(kTargetValues, pool.n_samples() * pool.n_classes());
  if (store != nullptr) store->create("epig", {pool.n_rows()}, at::kFloat);
  for (int64_t piece = 0; piece * length < n_targets; ++piece) {
    const Range targets = Range{0, n_targets}.piece(piece, length);
    Outcomes outcomes;
    if (store != nullptr)
      outcomes = Outcomes::of(read_samples(*store, name, targets).flatten(1).t());
    outcomes = pool.share(outcomes);
    const Outcomes none = Outcomes::none(pool.n_samples()).to(outcomes.weights.device());
    const double share = static_cast<double>(targets.size()) / static_cast<double>(n_targets);
    pool.score([&](const at::Tensor& rows,
                   Range) { return entropy_given(rows, none) - entropy_given(rows, outcomes); },
               [&](Range rows, const at::Tensor& scores) {
                 const at::Tensor part = scores.clamp_min(0) * share;
                 store->write("epig", rows.begin,
                              piece == 0 ? part : part + (*store)["epig"].read(rows));
               });
  }
}

/// The largest of log(weight) plus Gumbel noise are a draw without replacement.
at::Tensor add_gumbel_noise(const at::Tensor& weights, const at::Tensor& ids, uint64_t seed) {
  at::Tensor keys = weights.clamp_min(1e-300).log();
  auto key = keys.accessor<double, 1>();
  const auto id = ids.accessor<int64_t, 1>();
  for (int64_t i = 0; i < id.size(0); ++i)
    key[i] -= std::log(-std::log(draw_for_choice(seed, 0, static_cast<uint32_t>(id[i]))));
  return keys;
}

}  // namespace

double draw_for_choice(uint64_t seed, uint32_t purpose, uint32_t index) {
  const Words words = philox({index, purpose, 1, 0},
                             {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)});
  return (words.w0 + 0.5) * 0x1p-32;
}

Choice choose_rows(const Cluster& cluster, const Settings& settings, ArrayStore* store) {
  if (!compares_samples(settings)) return {};
  try {
    const at::NoTF32Guard true_float32;
    const Pool pool(cluster, store);
    if (!settings.target.inputs.empty()) store_epig(pool, store);
    if (settings.task.rank_by != "batch_bald") return {};
    return choose_batch(pool, settings.task.most_uncertain, settings.task.joint_draws,
                        settings.seed);
  } catch (const std::exception&) {
    cluster.world().end_job();
  }
}

Shape rank_rows(const Task& task, const SetArrays& set, const std::string& score, int64_t n,
                uint64_t seed) {
  const bool draws = score == "power_bald";
  // The top of the heap is the most certain row kept so far, the later one of a tie.
  std::priority_queue<std::pair<double, int64_t>> kept;
  set.for_each_chunk([&](Range rows) {
    const Columns columns = read_columns(task, set, rows);
    const Column& column =
        *std::ranges::find(columns, draws ? "mutual_information" : score, &Column::name);
    const at::Tensor doubt = column.values.to(at::kDouble) * column.direction;
    const at::Tensor certainty =
        -(draws ? add_gumbel_noise(doubt, set.read("rows", rows), seed) : doubt);
    const auto values = certainty.accessor<double, 1>();
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (std::ssize(kept) == n && values[i] >= kept.top().first) continue;
      kept.emplace(values[i], rows.begin + i);
      if (std::ssize(kept) > n) kept.pop();
    }
  });
  Shape positions(kept.size());
  for (; !kept.empty(); kept.pop()) positions[kept.size() - 1] = kept.top().second;
  return positions;
}

}  // namespace dropcast
