#include "sites/draw.h"

#include "kernels/attention.h"
#include "model/edit.h"

namespace dropcast {
namespace {

at::Tensor per_channel(const Site& site, const at::Tensor& value, double x, const Drop& drop,
                       const Tile& tile) {
  TORCH_CHECK(value.dim() >= 2, "channel dropout needs at least two axes");
  Shape shape = value.sizes().vec();
  std::fill(shape.begin() + 2, shape.end(), 1);
  return apply_dropout(at::full(shape, x, value.options()), site.stream, drop, tile);
}

at::Tensor run_site(const Site& site, at::Tensor value, const Tile& tile);

/// A value without rows has the draws of one row that all rows share.
at::Tensor take_from_block(const Site& site, const at::Tensor& value, const Tile& tile) {
  const Range samples = tile.block->samples;
  at::Tensor& drawn = tile.block->by_stream[{site.stream.site, site.stream.first_id}];
  if (!drawn.defined()) {
    Site of_row = site;
    of_row.stream.layout = Layout{};
    of_row.stream.is_same_for_all_rows = true;
    const Tile block{tile.device,   1,           samples.size(),
                     samples.begin, tile.seed,   tile.row_ids,
                     tile.is_plain, tile.stratum};
    const at::Tensor ones =
        at::ones({1}, value.options()).expand(with_rows(samples.size(), value.sizes()));
    drawn = site.is_dropout() ? apply_dropout(ones.narrow(0, 0, 1).contiguous(), of_row.stream,
                                              drop_of(site, block, true), block)
                              : run_site(of_row, ones, block);
  }
  const at::Tensor own = drawn[tile.first_sample - samples.begin];
  return site.is_dropout() ? value * own : own;
}

at::Tensor run_site(const Site& site, at::Tensor value, const Tile& tile) {
  if (tile.block != nullptr && !site.stream.layout && value.scalar_type() == at::kFloat &&
      value.dim() < kMostAxes && (site.masks_elements() || !site.is_dropout()))
    return take_from_block(site, value, tile);
  // A model that runs one row at a time may draw a single number for it.
  if (value.dim() == 0 && site.stream.layout) return run_site(site, value.unsqueeze(0), tile)[0];
  const bool is_idle = !tile.row_ids.defined();
  if (!site.is_dropout()) {
    if (is_idle) return at::full(value.sizes(), 0.5, value.options().dtype(at::kFloat));
    return draw_uniform(value, site.stream, tile, site.kind == SiteKind::kNormal);
  }
  TORCH_CHECK(value.is_floating_point(), "dropout needs floating-point values, and gets ",
              dtype_text(value.scalar_type()));
  if (is_idle) return value.clone();
  if (!site.masks_channels()) {
    return apply_dropout(std::move(value), site.stream, drop_of(site, tile), tile);
  }
  const at::Tensor factors = channel_factors(site, value, tile);
  at::Tensor result = is_only_reference(value) ? value.mul_(factors) : value * factors;
  if (site.kind == SiteKind::kChannel) return result;
  return result.add_(per_channel(site, result, 0, drop_of(site, tile), tile));
}

}  // namespace

const OpPtr& site_op() {
  static const OpPtr op =
      value_op("site", {"self"}, [](Stack& args, const Node& node, const Tile& tile) {
        return run_site(*node.site, std::move(args[0]).toTensor(), tile);
      });
  return op;
}

const OpPtr& attention_op() {
  static const OpPtr op =
      value_op("attention", aten_op("scaled_dot_product_attention")->arg_names,
               [](const Stack& args, const Node& node, const Tile& tile) {
                 return attend(args, node.site->stream, drop_of(*node.site, tile), tile);
               });
  return op;
}

Operand append_site(Graph& graph, const Node& origin, const Site& site, const Operand& value) {
  Operand result = graph.append(origin, site.is_on() ? site_op() : aten_op("alias"), {value});
  if (site.is_on()) graph.nodes.back().site = site;
  return result;
}

Drop drop_of(const Site& site, const Tile& tile, bool input_is_shared) {
  const bool is_alpha = site.kind == SiteKind::kAlpha || site.kind == SiteKind::kChannelAlpha;
  const double rate = tile.is_plain ? 0 : site.rate;
  Drop drop = is_alpha ? alpha_drop(rate) : plain_drop(rate);
  drop.input_is_shared = input_is_shared;
  drop.stratum = tile.stratum;
  return drop;
}

at::Tensor channel_factors(const Site& site, const at::Tensor& value, const Tile& tile,
                           bool input_is_shared) {
  Drop drop = drop_of(site, tile, input_is_shared);
  drop.kept = 0;
  drop.dropped = 0;
  return per_channel(site, value, 1, drop, tile);
}

std::vector<Site> list_sites(const Graph& graph) {
  std::vector<Site> sites;
  for (const Node& node : graph.nodes) {
    if (node.site) sites.push_back(*node.site);
  }
  return sites;
}

Graph bind_sites(const Graph& graph, const SiteTable& table) {
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!node.site) return false;
    const auto found = table.find(node.site->stream.site);
    if (found == table.end()) {
      const char* plain = node.op == attention_op() ? "scaled_dot_product_attention" : "clone";
      return replace(result, node, aten_op(plain), node.args);
    }
    result.nodes.push_back(node);
    result.nodes.back().site = found->second;
    return true;
  });
}

std::vector<bool> find_sampled(const Graph& graph) {
  return find_dependents(graph, {}, [](const Node& node) { return node.site.has_value(); });
}

}  // namespace dropcast
