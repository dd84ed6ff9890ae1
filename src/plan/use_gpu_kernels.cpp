// On a GPU, a site takes in the ReLU or the softmax before it, and a convolution on the first
// channel dropout sums per-channel parts that are computed once for a row.

#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

bool fuse_with_producer(const Node& node, const Links& links, Graph& result) {
  static const OpPtr with_relu =
      value_op("relu_site", {"self"}, [](Stack& args, const Node& call, const Tile& tile) {
        Drop drop = drop_of(*call.site, tile);
        drop.has_relu = true;
        return apply_dropout(std::move(args[0]).toTensor(), call.site->stream, drop, tile);
      });
  static const OpPtr with_softmax =
      value_op("softmax_site", {"self"}, [](Stack& args, const Node& call, const Tile& tile) {
        return apply_softmax_dropout(std::move(args[0]).toTensor(), false, call.site->stream,
                                     drop_of(*call.site, tile), tile);
      });
  const Node* before = node.op == site_op() && node.site->masks_elements()
                           ? links.producer(node.args[0], {"relu", "softmax"})
                           : nullptr;
  if (before == nullptr || links.only_user(before->output()) != &node) return false;
  const Type& input = result.type(before->args[0]);
  const int64_t last = input.rank() - 1;
  if (before->is("softmax") && (before->number_arg("dim") != last || !input.rows ||
                                input.rows->axis == last || c10::elementSize(input.dtype) < 4)) {
    return false;
  }
  return replace_with_site(result, node, *node.site, before->is("relu") ? with_relu : with_softmax,
                           {before->args[0]});
}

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

bool mix_channels(const Node& node, const Links& links, const PlanRequest& request, Graph& result) {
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

Graph use_gpu_kernels(const Graph& graph, const PlanRequest& request) {
  if (request.device.is_cpu()) return graph;
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    return fuse_with_producer(node, links, result) || mix_channels(node, links, request, result);
  });
}

}  // namespace dropcast
