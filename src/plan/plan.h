#pragma once

#include <optional>
#include <string>
#include <vector>

#include "dropcast/settings.h"
#include "model/frame.h"
#include "model/model.h"
#include "plan/cost.h"
#include "plan/site.h"

namespace dropcast {

struct PlannedOutput {
  std::string name;
  Shape row_shape;
  at::ScalarType dtype = at::kFloat;
  RowLayout layout;  ///< In the plain graph.
};

/// How to sample one model on inputs of one shape.
struct Plan {
  /// The file's graph with its sites placed and its norms frozen. The plan must equal it.
  Program plain;
  std::optional<int64_t> plain_batch;
  /// The same without mutation and idle nodes, for those who ask what the model computes.
  Graph pure;

  /// As in `SplitGraph`, rewritten for speed.
  Program shared;
  Program sampled;
  Cost shared_cost;
  Cost sampled_cost;
  /// Of the shared and the sampled part before any rewrite, for one row and one sample.
  std::pair<double, double> dense_flops;

  /// Both parts take batches of at least `least_rows` that are multiples of `row_multiple`.
  int64_t least_rows = 1;
  int64_t row_multiple = 1;
  bool takes_one_sample = false;     ///< A site without rows allows only one sample per tile.
  bool shares_work_in_tile = false;  ///< So a tile should have many samples of a row.
  bool has_half_precision = false;

  std::vector<PlannedOutput> outputs;
  std::vector<PlannedOutput> added_outputs;  ///< By `preprocess`. They follow the others.
  std::vector<Site> sites;                   ///< Those that are off included.
  std::vector<std::string> frozen_norms;

  /// Whether turning dropout off gives `eval()`, which it doesn't if there are other draws.
  bool has_plain_pass() const {
    return std::ranges::all_of(
        sites, [](const Site& site) { return site.is_dropout() || site.is_augmentation; });
  }
  /// The number of rows to which `n_rows` must be padded.
  int64_t padded(int64_t n_rows) const {
    return round_up(std::max(n_rows, least_rows), row_multiple);
  }
};

struct PlanRequest {
  SiteSettings sites;
  std::string output;  ///< The one to keep. Empty for all.
  at::Device device = at::kCPU;
  int64_t n_samples = 1;  ///< Per row on this rank, to weigh the rewrites by.
  AugmentSettings augment;
  bool undoes_geometry = false;
  bool keeps_sizes = false;                   ///< The plan is to run on other lengths too.
  at::ScalarType product_dtype = at::kFloat;  ///< For matrix products and convolutions.
};

/// `examples` are a few rows of each input, on the request's device.
Plan make_plan(const Model& model, const Tensors& examples, const PlanRequest& request);

/// Refuses a plan that would understate the uncertainty: no site draws, or a rate is unknown.
void check_sites(const Plan& plan, const SiteSettings& settings);

}  // namespace dropcast
