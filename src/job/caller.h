#pragma once

#include <atomic>

#include "cluster/cluster.h"
#include "data/source.h"
#include "model/model.h"
#include "support/console.h"

namespace dropcast {

struct OpenedModel {
  std::shared_ptr<const ModelFile> file;
  std::string digest;
};

/// What a job has from whoever started it, beside its settings.
struct Caller {
  /// Collective. It gives nothing to a rank that says that it does not want the model.
  using OpenModel = std::function<OpenedModel(bool is_wanted)>;

  const std::atomic<bool>& wants_to_stop;
  Console console;
  /// By the names that stand in the settings in place of paths.
  std::map<std::string, OpenModel> models;
  Sources sources;          ///< On rank 0.
  bool feeds_rows = false;  ///< Whether rank 0 has any. It then reads for all ranks.
  bool is_scratch = false;  ///< The results will be read at once, and never resumed.
};

}  // namespace dropcast
