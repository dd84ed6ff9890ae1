// A linear layer or a convolution on the first dropout of a shared value takes in that dropout.

#include "kernels/masked.h"
#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// A table of sums costs about as much as this many samples of a plain product.
constexpr int64_t kLeastSamples = 6;
/// Each channel's part of a convolution is stored, and all parts should stay in cache.
constexpr int64_t kMostPartBytes = 16 << 20;

bool fuse_linear(Graph& graph, const Node& node, bool has_relu, const Site& site,
                 const Operand& shared) {
  static const OpPtr op = value_op(
      "masked_linear", {"input", "panels", "bias", "outputs", "has_relu"},
      [](const Stack& args, const Node& call, const Tile& tile) {
        const MaskedLinear layer{args[1].toTensor(), args[2].toTensor(), args[3].toInt(),
                                 args[4].toBool()};
        return layer(args[0].toTensor(), call.site->stream, drop_of(*call.site, tile), tile);
      });
  const auto weights = constant_weights(graph, node);
  if (!weights || graph.type(node).rank() != 2) return false;
  const MaskedLinear layer = MaskedLinear::prepare(weights->first, weights->second, has_relu);
  return replace_with_site(
      graph, node, site, op,
      {shared, add_weight_of(graph, node, "panels", layer.panels),
       add_weight_of(graph, node, "bias", layer.bias), number(layer.n_outputs), number(has_relu)});
}

bool fuse_convolution(Graph& graph, const Node& node, bool has_relu, const Site& site,
                      const Operand& shared) {
  static const OpPtr op = value_op(
      "channel_mix", kConvolutionArgs, [](const Stack& args, const Node& call, const Tile& tile) {
        return ChannelMix{read_convolution(args), args[1].toTensor()}(
            args[0].toTensor(), call.site->stream, drop_of(*call.site, tile), tile);
      });
  auto convolution = as_convolution(graph, node);
  if (!convolution || convolution->n_groups != 1 ||
      graph.type(node).n_bytes() * convolution->weight.size(1) > kMostPartBytes)
    return false;
  convolution->has_relu = has_relu;
  return replace_with_site(
      graph, node, site, op,
      convolution_args(graph, node, shared, ChannelMix::prepare(*convolution).taps, *convolution));
}

}  // namespace

Graph fuse_masked_layers(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu() || request.n_samples < kLeastSamples) return graph;
  const Links links(graph);
  return rewrite_with_relu(graph, [&](const Node& node, bool has_relu, Graph& result) {
    if (!node.is_any({"linear", "convolution"}) || !graph.type(node).has_rows_first()) return false;
    const Node* flattened = node.is("linear") ? links.producer(node.args[0], {"reshape"}) : nullptr;
    const Node* masked =
        links.producer((flattened != nullptr ? *flattened : node).args[0], {"dropcast::site"});
    const Node* repeat =
        masked == nullptr ? nullptr : links.producer(masked->args[0], {"dropcast::repeat"});
    if (repeat == nullptr || graph.type(*masked).dtype != at::kFloat) return false;
    const Site& site = *masked->site;
    if (node.is("linear"))
      return site.masks_elements() && fuse_linear(result, node, has_relu, site, repeat->args[0]);
    return site.kind == SiteKind::kChannel &&
           fuse_convolution(result, node, has_relu, site, repeat->args[0]);
  });
}

}  // namespace dropcast
