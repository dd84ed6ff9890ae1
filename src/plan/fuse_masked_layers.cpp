// A linear layer or a convolution on the first dropout of a shared value takes in that dropout.

#include "kernels/masked.h"
#include "plan/edit.h"
#include "plan/rewrites.h"
#include "plan/site.h"

namespace dropcast {
namespace {

/// A table of sums costs about as much as this many samples of a plain product.
constexpr int64_t kLeastSamples = 6;
/// Each channel's part of a convolution is stored, and all parts should stay in cache.
constexpr int64_t kMostPartBytes = 16 << 20;

template <typename Kernel>
bool replace_masked(Graph& graph, const Node& node, const std::string& name, const Kernel& kernel,
                    const Site& site, const Operand& shared) {
  const auto call = [kernel, site](const Stack& args, const Tile& tile) {
    return kernel(args[0].toTensor(), site.stream, drop_of(site, tile), tile);
  };
  return replace(graph, node, value_op(name, call, SharesWork{}), {shared});
}

}  // namespace

Graph fuse_masked_layers(const Graph& graph, const Tuning& tuning) {
  if (tuning.n_samples < kLeastSamples) return graph;
  const Links links(graph);
  return rewrite_with_relu(graph, [&](const Node& node, bool has_relu, Graph& result) {
    if (!node.find_arg("weight")) return false;
    const Node* masked = links.producer(node.args[0]);
    while (node.is("linear") && masked != nullptr &&
           masked->is_any({"reshape", "flatten", "squeeze", "contiguous"})) {
      masked = links.producer(masked->args[0]);
    }
    const Site* site = masked == nullptr ? nullptr : site_of(*masked);
    const Node* repeat =
        site == nullptr ? nullptr : links.producer(masked->args[0], {"dropcast::repeat"});
    if (repeat == nullptr || !tuning.is_cpu_float(masked->output())) return false;
    const Fact& output = tuning.facts[node.output()];
    if (node.is("linear") && site->masks_elements()) {
      const auto weights = constant_weights(graph, node, tuning);
      return weights && output.shape.size() == 2 && output.shape[0] == tuning.facts.n_rows &&
             replace_masked(result, node, "masked_linear",
                            MaskedLinear(weights->first, weights->second, has_relu), *site,
                            repeat->args[0]);
    }
    auto convolution = as_convolution(graph, node, tuning);
    if (!convolution || site->kind != SiteKind::kChannel || convolution->n_groups != 1 ||
        !tuning.may_change_strides ||
        output.n_bytes() / tuning.facts.n_rows * convolution->weight.size(1) > kMostPartBytes) {
      return false;
    }
    convolution->has_relu = has_relu;
    return replace_masked(result, node, "channel_mix", ChannelMix(*convolution), *site,
                          repeat->args[0]);
  });
}

}  // namespace dropcast
