#pragma once

#include "axes/lift.h"
#include "canonical/specialise.h"
#include "dropcast/settings.h"
#include "model/model.h"
#include "plan/head.h"
#include "sites/choose_sites.h"

namespace dropcast {

/// Which model to make of a file.
struct ModelRequest {
  SiteSettings sites;
  std::string output;  ///< Those to keep, with commas between them. Empty for all.
  AugmentSettings augment;
  bool undoes_geometry = false;
  bool cuts_head = false;
  std::string padding = "none";  ///< As for `find_padding`.
};

/// A file's model for one batch size.
struct Reading {
  Tensors rows;
  std::vector<std::string> output_names;
  SavedMode mode = SavedMode::kTraining;
  std::vector<Site> sites;  ///< Those that are off included.
  /// The file's graph with its sites placed and its norms frozen.
  Graph plain;
  Graph canonical;
  std::string reads_data;  ///< As in `SpecialGraph`.
  std::vector<KeptModule> kept_in_eval;
  Head head;

  int64_t n_rows() const { return rows[0].size(0); }
};

/// `examples` are as for `ModelFile::model`, and are repeated or cut to `n_rows`.
Reading read_model(const ModelFile& file, const Tensors& examples, int64_t n_rows,
                   const ModelRequest& request);

/// A graph recorded with some modules in training mode must differ from `eval()` in dropout alone.
void check_against_evaluation(const ModelFile& file, const Tensors& examples, int64_t n_rows);

}  // namespace dropcast
