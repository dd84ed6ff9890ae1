// On a GPU in float32, a convolution on the first channel dropout sums per-channel parts that are
// computed once for a row.

#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// Takes the arguments of a convolution with one group for each channel, on rows without samples.
c10::IValue run_mix_channels(Stack& args, const Node& node, const Tile& tile) {
  static const OpPtr convolution = aten_op("convolution");
  const at::Tensor factors =
      channel_factors(*node.site, args[0].toTensor(), tile, /*input_is_shared=*/true);
  const c10::IValue bias = std::exchange(args[2], {});
  convolution->call(args, node, tile);
  const at::Tensor& parts = args[0].toTensor();
  Shape shape = with_rows(tile.batch_size(), parts.sizes().slice(1));
  shape[1] /= factors.size(1);
  at::Tensor sums = at::bmm(factors.view({tile.n_rows, tile.n_samples, -1}),
                            parts.reshape({tile.n_rows, factors.size(1), -1}))
                        .view(shape);
  if (!bias.isNone()) sums.flatten(2).add_(bias.toTensor().unsqueeze(1));
  return sums;
}

bool mix_convolution(const Node& node, const Links& links, const PlanRequest& request,
                     Graph& result) {
  static const OpPtr op =
      value_op("mix_channels", aten_op("convolution")->arg_names, run_mix_channels);
  const Node* masked =
      node.is("convolution") ? links.producer(node.args[0], {"dropcast::site"}) : nullptr;
  if (masked == nullptr || masked->site->kind != SiteKind::kChannel) return false;
  const Node* repeat = links.producer(masked->args[0], {"dropcast::repeat"});
  const at::Tensor weight = weight_of(result, node.args[1]);
  const Type& output = result.type(node);
  // The parts come from a slower kernel, and take as much memory as one sample for each channel.
  constexpr int64_t kLeastSamplesToMix = 16;
  if (repeat == nullptr || !weight.defined() || node.number_arg("groups") != 1 ||
      node.number_arg("transposed") != 0 || !output.has_rows_first() ||
      weight.scalar_type() != output.dtype || weight.element_size() < 4 ||
      weight[0][0].numel() == 1 ||
      request.n_samples < std::max(kLeastSamplesToMix, weight.size(1) / 2)) {
    return false;
  }
  Node grouped = node;
  grouped.args[0] = repeat->args[0];
  grouped.args[1] = add_weight_of(result, node, "by channel",
                                  weight.transpose(0, 1).flatten(0, 1).unsqueeze(1).contiguous());
  grouped.arg("groups") = number(weight.size(1));
  return replace_with_site(result, node, *masked->site, op, grouped.args);
}

}  // namespace

Graph mix_channels(const Graph& graph, const PlanRequest& request) {
  if (request.device.is_cpu() || !is_float32(request.arithmetic)) return graph;
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    return mix_convolution(node, links, request, result);
  });
}

}  // namespace dropcast
