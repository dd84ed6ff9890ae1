#pragma once

#include "dropcast/settings.h"
#include "model/model.h"
#include "sites/draw.h"
#include "sites/saved_mode.h"

namespace dropcast {

struct SitedGraph {
  Graph graph;              ///< Its site nodes are the sites that are on.
  std::vector<Site> sites;  ///< All that the outputs may depend on, those that are off included.
};

/// Finds the model's sites and sets them as the user asked. A pattern that matches nothing is
/// refused.
SitedGraph choose_sites(Model model, const SiteSettings& settings);

/// Refuses sites that would understate the uncertainty: none draws, a rate is unknown, or the file
/// may have lost others and the user has not said which are wanted.
void check_sites(const std::vector<Site>& sites, SavedMode mode, const SiteSettings& settings);

}  // namespace dropcast
