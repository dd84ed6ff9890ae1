// A mask scales by a number that is not negative, so it may as well come after a ReLU. A channel's
// mask may come after pooling too. What it moves past is then shared, or the mask is smaller.

#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

bool commutes(const Site& site, const Node& next, const Graph& graph) {
  if (!site.masks_elements() && site.kind != SiteKind::kChannel) return false;
  if (next.is_any({"relu", "leaky_relu"})) return true;
  if (site.kind != SiteKind::kChannel || next.outputs.size() != 1) return false;
  // Pooling over as many axes as there are after the channels.
  const std::string axes = std::to_string(graph.type(next).rank() - 2) + "d";
  return next.is_any({"max_pool" + axes, "avg_pool" + axes, "adaptive_avg_pool" + axes});
}

}  // namespace

Graph delay_sites(const Graph& given) {
  Graph graph = given;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    if (graph.nodes[i].op != site_op()) continue;
    const Node* user = Links(graph).only_user(graph.nodes[i].output());
    if (user == nullptr || !commutes(*graph.nodes[i].site, *user, graph) ||
        graph.type(*user).rows != graph.type(graph.nodes[i]).rows) {
      continue;
    }
    Node& site = graph.nodes[i];
    Node& next = graph.nodes[user - graph.nodes.data()];
    graph.types[site.output()] = graph.type(next);
    std::swap(site.args[0], next.args[0]);
    std::swap(site.outputs, next.outputs);
    std::swap(site, next);
  }
  return graph;
}

}  // namespace dropcast
