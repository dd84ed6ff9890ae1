#pragma once

#include <functional>
#include <set>

#include "model/edit.h"
#include "sites/draw.h"
#include "sites/saved_mode.h"

namespace dropcast {

/// Given a site as the file has it, says how it runs.
using SiteChoice = std::function<Site(const Site&)>;

/// The state of one walk over a graph that turns its random operations into sites. Each family of
/// operations has a rule, declared below, that works through it.
class SitePlacer {
 public:
  SitePlacer(const Model& model, SiteChoice choose);

  const Links& links() const { return links_; }
  /// Whether an attention rate of 0 at this node is the rate used in training.
  bool trusts_zero_rate(const Node& node) const;

  /// Numbers the next site, whether it is on or not, and returns it as chosen.
  Site next(const Node& node, SiteKind kind, double rate, bool has_lost_rate = false,
            const std::string& suffix = "", const std::string& true_kind = "");

  /// Later in the walk, `node` passes its first argument on.
  void bypass(const Node& node) { bypassed_.insert(&node); }
  bool is_bypassed(const Node& node) const { return bypassed_.contains(&node); }

 private:
  Links links_;
  SavedMode mode_;
  std::vector<bool> is_tangled_;
  SiteChoice choose_;
  uint32_t n_sites_ = 0;
  std::set<const Node*> bypassed_;
};

/// Makes `value` the result of `node`, writing it to the first argument if the node is in-place.
bool yield_result(Graph& graph, const Node& node, const Operand& value);

/// The node's rate argument, which must be a constant from 0 to 1.
double rate_argument(const Node& node, std::string_view arg_name);

bool place_dropout(SitePlacer& placer, const Node& node, Graph& result);
bool place_attention(SitePlacer& placer, const Node& node, Graph& result);
bool place_recurrent(SitePlacer& placer, const Node& node, Graph& result);
bool place_depth(SitePlacer& placer, const Node& node, Graph& result);
bool place_draw(SitePlacer& placer, const Node& node, Graph& result);

/// Refuses by name a random operation that is still there once the sites are placed.
void refuse_other_draws(const Graph& graph);

/// Puts the random operations under our seed.
Graph place_sites(const Model& model, const SiteChoice& choose);

}  // namespace dropcast
