// A site on a shared value writes each sample's masked copy itself, so the repeat is not stored.

#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {

Graph fuse_repeats(const Graph& graph, const PlanRequest& /*request*/) {
  static const OpPtr op =
      value_op("repeat_site", {"self"}, [](Stack& args, const Node& node, const Tile& tile) {
        return apply_dropout(std::move(args[0]).toTensor(), node.site->stream,
                             drop_of(*node.site, tile, /*input_is_shared=*/true), tile);
      });
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (node.op != site_op() || !node.site->is_dropout() || node.site->masks_channels())
      return false;
    const Node* repeat = links.producer(node.args[0], {"dropcast::repeat"});
    return repeat != nullptr && replace_with_site(result, node, *node.site, op, repeat->args);
  });
}

}  // namespace dropcast
