// Dropout that attention applies to its weights without a node of its own.

#include "sites/site_placer.h"

namespace dropcast {
namespace {

bool place_in_fused_attention(SitePlacer& placer, const Node& node, Graph& result) {
  const double rate = rate_argument(node, "dropout_p");
  const Site site =
      placer.next(node, SiteKind::kAttention, rate, rate == 0 && !placer.trusts_zero_rate(node));
  result.nodes.push_back(node);
  result.nodes.back().arg("dropout_p") = number(0.0);
  if (!site.is_on()) return true;
  result.nodes.back().op = attention_op();
  result.nodes.back().site = site;
  return true;
}

/// At a rate of 0, `nn.MultiheadAttention` calls no dropout between its softmax and its product.
bool is_bare_softmax(const Links& links, const Node& node) {
  if (!node.is_any({"softmax", "_softmax"}) || node.scopes.empty() ||
      node.scopes.back().type != "MultiheadAttention")
    return false;
  const Node* next = &node;
  while (!next->is_any({"dropout", "native_dropout", "bmm", "matmul"}) &&
         !links.users(next->output()).empty()) {
    next = links.users(next->output()).front();
  }
  return !next->is_any({"dropout", "native_dropout"});
}

}  // namespace

bool place_attention(SitePlacer& placer, const Node& node, Graph& result) {
  if (node.is("scaled_dot_product_attention"))
    return place_in_fused_attention(placer, node, result);
  if (!is_bare_softmax(placer.links(), node)) return false;
  const Site site = placer.next(node, SiteKind::kAttention, 0, !placer.trusts_zero_rate(node));
  const Operand weights = result.append(node, node.op, node.args);
  return yield_result(result, node, append_site(result, node, site, weights));
}

}  // namespace dropcast
