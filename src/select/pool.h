#pragma once

#include "cluster/cluster.h"
#include "data/array_store.h"
#include "select/outcomes.h"

namespace dropcast {

/// The samples of the rows to choose from. They stay in rank 0's store, which deals them out in
/// pieces for each pass. Construction and all calls but `read` and the sizes are collective.
class Pool {
 public:
  /// From some rows on the device, and which they are, to a float64 score for each.
  using Scorer = std::function<at::Tensor(const at::Tensor&, Range)>;

  /// `store` is rank 0's, and null elsewhere. Both must outlive it.
  Pool(const Cluster& cluster, const ArrayStore* store);

  bool is_root() const { return store_ != nullptr; }
  int64_t n_samples() const { return shape_[0]; }
  int64_t n_rows() const { return shape_[1]; }
  int64_t n_classes() const { return shape_[2]; }

  /// On rank 0: float32 [rows, classes, samples].
  at::Tensor read(Range rows) const;
  int64_t from_root(int64_t number) const;
  /// Rank 0's, on each rank's device.
  Outcomes share(const Outcomes& outcomes) const;
  /// Gives all rows' scores to rank 0's `take`, in order and on the host.
  void score(const Scorer& scorer, const std::function<void(Range, const at::Tensor&)>& take) const;

 private:
  const Cluster& cluster_;
  const ArrayStore* store_;
  Shape shape_;
};

}  // namespace dropcast
