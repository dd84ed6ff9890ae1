#pragma once

#include "dropcast/settings.h"
#include "model/model.h"
#include "plan/site.h"

namespace dropcast {

struct SitedGraph {
  Graph graph;              ///< Its site nodes are the sites that are on.
  std::vector<Site> sites;  ///< All that the outputs may depend on, those that are off included.
};

/// Finds the model's sites and sets them as the user asked. A pattern that matches nothing is
/// refused.
SitedGraph choose_sites(const Graph& graph, bool has_training_rates, const SiteSettings& settings);

}  // namespace dropcast
