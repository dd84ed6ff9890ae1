#pragma once

#include <functional>
#include <map>

#include "support/tensors.h"

namespace dropcast {

/// Runs work that recurs as CUDA graphs, at the cost of one launch.
class Replays {
 public:
  /// All that varies between calls with one key must be in the content of the tensors. Some may be
  /// undefined.
  using Work = std::function<Tensors(const Tensors&)>;

  /// Gives `work(inputs)`, or at least the first `n_wanted` of that. The second call with a key and
  /// shapes records it, and later ones replay.
  Tensors run(Shape key, const Tensors& inputs, size_t n_wanted, const Work& work);

  /// Frees the graphs' memory.
  void clear() { recordings_.clear(); }
  int64_t n_replayed() const { return n_replayed_; }

 private:
  struct Recording {
    std::function<void()> replay;
    Tensors inputs;
    Tensors outputs;
  };

  static void record(Recording& recording, const Tensors& inputs, const Work& work);

  std::map<Shape, Recording> recordings_;
  int64_t n_replayed_ = 0;
};

}  // namespace dropcast
