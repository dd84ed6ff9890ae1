#pragma once

// The nodes that draw. In a tile without row ids, dropout copies its input and other draws give
// one half.

#include <map>
#include <vector>

#include "model/graph.h"
#include "random/mask.h"

namespace dropcast {

/// From one tensor to one of equal shape.
const OpPtr& site_op();
/// All of `scaled_dot_product_attention`, so the weights that it masks are no value.
const OpPtr& attention_op();

/// Appends the site on `value`. One that is off is an alias, as dropout is in `eval()`.
Operand append_site(Graph& graph, const Node& origin, const Site& site, const Operand& value);

/// If `input_is_shared`, the site repeats its input for the samples as it masks it.
Drop drop_of(const Site& site, const Tile& tile, bool input_is_shared = false);

/// For a site that `masks_channels`: what each channel of `value` is multiplied by, with the
/// tile's samples, as [N, C, 1, ...].
at::Tensor channel_factors(const Site& site, const at::Tensor& value, const Tile& tile,
                           bool input_is_shared = false);

/// The graph's sites, in execution order.
std::vector<Site> list_sites(const Graph& graph);

/// Sites by their number, which is `stream.site`.
using SiteTable = std::map<uint32_t, Site>;

/// Gives the graph's sites their entries in `table`. The others are turned off.
Graph bind_sites(const Graph& graph, const SiteTable& table);

/// Marks the values that a draw feeds.
std::vector<bool> find_sampled(const Graph& graph);

}  // namespace dropcast
