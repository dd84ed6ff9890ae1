// Dropout that attention applies to its weights without a node of its own.

#include <cmath>
#include <limits>

#include "plan/site_placer.h"

namespace dropcast {
namespace {

constexpr double kMasked = -std::numeric_limits<double>::infinity();

/// With grouped heads, each head of the keys and values serves several heads of the queries.
at::Tensor match_heads(const at::Tensor& grouped, const at::Tensor& full, bool is_grouped) {
  if (!is_grouped || grouped.size(-3) == full.size(-3)) return grouped;
  return grouped.repeat_interleave(full.size(-3) / grouped.size(-3), -3);
}

/// Takes query, key, attn_mask, is_causal, scale and enable_gqa.
c10::IValue attention_weights(const Stack& args, const Tile& /*tile*/) {
  const at::Tensor& query = args[0].toTensor();
  // PyTorch's kernels accumulate in float32 too.
  const auto dtype = at::promote_types(query.scalar_type(), at::kFloat);
  const at::Tensor key = match_heads(args[1].toTensor(), query, args[5].toBool()).to(dtype);
  const double scale = args[4].isNone() ? 1 / std::sqrt(static_cast<double>(query.size(-1)))
                                        : args[4].toScalar().toDouble();
  at::Tensor scores = at::matmul(query.to(dtype) * scale, key.transpose(-1, -2));
  if (args[3].toBool()) {
    scores.add_(
        at::full(scores.sizes().slice(scores.dim() - 2), kMasked, scores.options()).triu_(1));
  }
  if (args[2].isNone()) return at::softmax(scores, -1);
  at::Tensor mask = args[2].toTensor();
  if (mask.scalar_type() == at::kBool) mask = at::where(mask, 0.0, kMasked);
  at::Tensor weights = at::softmax(scores.add_(mask), -1);
  // A query that may look at no key gets zeros. On a GPU, asking first would cost a wait.
  const at::Tensor is_blind = mask.amax(-1, true).isneginf();
  if (!weights.is_cpu() || is_blind.any().item<bool>()) weights.masked_fill_(is_blind, 0);
  return weights;
}

/// Takes weights, value and enable_gqa.
c10::IValue attention_sum(const Stack& args, const Tile& /*tile*/) {
  const at::Tensor& weights = args[0].toTensor();
  const at::Tensor value = match_heads(args[1].toTensor(), weights, args[2].toBool());
  return at::matmul(weights, value.to(weights.scalar_type())).to(value.scalar_type());
}

bool place_in_fused_attention(SitePlacer& placer, const Node& node, Graph& result) {
  const double rate = rate_argument(node, "dropout_p");
  const Site site =
      placer.next(node, SiteKind::kAttention, rate, rate == 0 && !placer.trusts_zero_rate(node));
  if (!site.is_on()) {
    result.nodes.push_back(node);
    result.nodes.back().arg("dropout_p") = number(0.0);
    return true;
  }
  const Operand weights =
      result.append(node, value_op("attention_weights", attention_weights),
                    {node.arg("query"), node.arg("key"), node.arg("attn_mask"),
                     node.arg("is_causal"), node.arg("scale"), node.arg("enable_gqa")});
  const Operand dropped = append_site(result, node, site, weights);
  return replace(result, node, value_op("attention_sum", attention_sum),
                 {dropped, node.arg("value"), node.arg("enable_gqa")});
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
