#include "select/pool.h"

namespace dropcast {
namespace {

at::Tensor samples_last(const at::Tensor& samples) {
  return without_tiny(samples.permute({1, 2, 0}).contiguous());
}

}  // namespace

Pool::Pool(const Cluster& cluster, const ArrayStore* store)
    : cluster_(cluster), store_(store), shape_(is_root() ? (*store)["samples"].shape() : Shape(3)) {
  for (int64_t& size : shape_) size = from_root(size);
}

at::Tensor Pool::read(Range rows) const {
  return samples_last(read_samples(*store_, "samples", rows));
}

int64_t Pool::from_root(int64_t number) const {
  cluster_.world().all().broadcast(&number, sizeof number);
  return number;
}

Outcomes Pool::share(const Outcomes& outcomes) const {
  const Tensors parts =
      broadcast_with_shapes(cluster_.world().all(), {outcomes.weights, outcomes.posteriors});
  return Outcomes{parts[0], parts[1]}.to(cluster_.device());
}

void Pool::score(const Scorer& scorer,
                 const std::function<void(Range, const at::Tensor&)>& take) const {
  const Group& ranks = cluster_.world().all();
  const int64_t n_values = cluster_.device().is_cpu() ? 1 << 19 : 8 << 20;
  const int64_t length =
      std::min(ceil_div(n_values, n_samples() * n_classes()), ceil_div(n_rows(), ranks.size()));
  for (int64_t first = 0; first * length < n_rows(); first += ranks.size()) {
    const auto rows_of = [&](int rank) { return Range{0, n_rows()}.piece(first + rank, length); };
    const Range mine = rows_of(ranks.rank());
    if (mine.empty()) return;
    for (int rank = 1; is_root() && rank < ranks.size() && !rows_of(rank).empty(); ++rank)
      send(ranks, rank, read_samples(*store_, "samples", rows_of(rank)));
    const at::Tensor samples =
        is_root() ? read_samples(*store_, "samples", mine)
                  : receive(ranks, 0, {n_samples(), mine.size(), n_classes()}, at::kFloat);
    const at::Tensor scores = scorer(samples_last(samples.to(cluster_.device())), mine).cpu();
    if (!is_root()) {
      send(ranks, 0, scores);
      continue;
    }
    take(mine, scores);
    for (int rank = 1; rank < ranks.size() && !rows_of(rank).empty(); ++rank)
      take(rows_of(rank), receive(ranks, rank, {rows_of(rank).size()}, at::kDouble));
  }
}

}  // namespace dropcast
