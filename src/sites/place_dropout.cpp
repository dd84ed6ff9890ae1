// The dropout operations of ATen.

#include "sites/site_placer.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::optional<SiteKind> dropout_kind(const Node& node) {
  if (node.is_any({"dropout", "dropout_", "native_dropout"})) return SiteKind::kElement;
  if (node.is_any({"feature_dropout", "feature_dropout_"})) return SiteKind::kChannel;
  if (node.is_any({"alpha_dropout", "alpha_dropout_"})) return SiteKind::kAlpha;
  if (node.is_any({"feature_alpha_dropout", "feature_alpha_dropout_"})) {
    return SiteKind::kChannelAlpha;
  }
  return std::nullopt;
}

/// Attention written out by hand: softmax, dropout, then a product with the values.
/// `dropcast.export` puts a clone before each dropout.
bool drops_attention_weights(const Links& links, const Node& node) {
  const std::initializer_list<std::string_view> casts = {"to",   "_to_copy", "type_as", "clone",
                                                         "view", "reshape",  "expand"};
  const Node* before = &node;
  while (const Node* cast = links.producer(before->args[0], casts)) before = cast;
  const Node* after = &node;
  while (const Node* cast = links.only_user(after->outputs[0], casts)) after = cast;
  return links.producer(before->args[0], {"softmax", "_softmax", "_safe_softmax"}) != nullptr &&
         std::ranges::any_of(links.users(after->outputs[0]), [](const Node* user) {
           return user->is_any({"matmul", "bmm", "einsum"});
         });
}

}  // namespace

bool place_dropout(SitePlacer& placer, const Node& node, Graph& result) {
  auto kind = dropout_kind(node);
  if (!kind) return false;
  if (node.outputs.size() > 1 && placer.links().is_used(node.outputs[1])) {
    refuse("the model reads the mask of {}, which is not supported", node.label());
  }
  const double rate = rate_argument(node, "p");
  bool has_lost_rate = false;
  if (kind == SiteKind::kElement && drops_attention_weights(placer.links(), node)) {
    kind = SiteKind::kAttention;
    // A Dropout module keeps its rate in eval mode. A functional call is often given 0 there.
    const bool is_module = !node.scopes.empty() && node.scopes.back().type == "Dropout";
    has_lost_rate = rate == 0 && !is_module && node.arg("train").number() == 0 &&
                    !placer.trusts_zero_rate(node);
  }
  const Site site = placer.next(node, *kind, rate, has_lost_rate);
  return yield_result(result, node, append_site(result, node, site, node.args[0]));
}

}  // namespace dropcast
