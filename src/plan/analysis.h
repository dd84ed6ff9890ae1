#pragma once

#include <string>
#include <vector>

#include "model/frame.h"
#include "plan/padding.h"
#include "plan/reading.h"

namespace dropcast {

struct ModelOutput {
  std::string name;
  Shape row_shape;
  at::ScalarType dtype = at::kFloat;
};

/// What is known of one model on rows of one shape, before any rewrite for speed.
struct Analysis {
  /// The file's graph with only its sites placed and its norms frozen, as `make_reference` runs it.
  /// Every plan must equal it.
  Program reference;
  int64_t reference_rows = 1;

  /// The canonical graph, lifted unless the model `runs_alone`.
  Graph graph;
  /// The node, if any, at which the structure stops showing that rows stay apart. The reference
  /// then runs one row at a time, so that they can't meet.
  std::string runs_alone;
  /// Of the shared and the sampled part, for one row and one sample.
  std::pair<double, double> dense_flops;
  bool has_half_precision = false;

  std::vector<ModelOutput> outputs;
  std::vector<ModelOutput> added_outputs;  ///< By `preprocess`. They follow the others.
  std::vector<Site> sites;                 ///< Those that are off included.
  SavedMode mode = SavedMode::kTraining;
  std::vector<std::string> frozen_norms;
  std::vector<KeptModule> kept_in_eval;
  Head head;  ///< If it is cut, all else here is of the model without it.
  PaddingFinding tokens;

  /// Whether turning dropout off gives `eval()`, which it doesn't if there are other draws.
  bool has_plain_pass() const {
    return std::ranges::all_of(
        sites, [](const Site& site) { return site.is_dropout() || site.is_augmentation; });
  }
};

/// `examples` are as for `ModelFile::model`, on the device that is to compute. They give the
/// shapes, and their content may get a model refused, but never allows a rewrite. A model that
/// mixes rows is refused, naming the node.
Analysis analyse(const ModelFile& file, const Tensors& examples, const ModelRequest& request);

}  // namespace dropcast
