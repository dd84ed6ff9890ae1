#include "plan/plan.h"

#include <algorithm>

#include "model/edit.h"
#include "model/traits.h"
#include "plan/hoist.h"
#include "plan/observer.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

Plan plan_without_rewrites(const Analysis& analysis) {
  Graph inputs = analysis.reference.graph().without_nodes();
  inputs.outputs = inputs.inputs;
  Plan plan{Rewrites::kNone,       Program(inputs),
            analysis.reference,    {},
            estimate_cost(inputs), estimate_cost(analysis.reference.graph())};
  plan.sampled_cost.flops = analysis.dense_flops.first + analysis.dense_flops.second;
  return plan;
}

std::vector<std::string> find_plain_sites(const Graph& graph, const PlanRequest& request) {
  const bool may_fuse_attention =
      request.kernels.has(Kernel::kAttention) && request.arithmetic != Arithmetic::kFloat;
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    if (node.op == site_op() ? node.site->is_dropout()
                             : node.op == attention_op() && may_fuse_attention)
      names.push_back(node.site->name);
  }
  return names;
}

}  // namespace

Tensors Plan::run(const Tensors& inputs, Tile tile) const {
  tile.length = full_length();
  Tile rows{tile.device, tile.n_rows};
  rows.length = tile.length;
  return run_sampled(shared.run(inputs, rows), draw_weights(tile), tile);
}

std::vector<Tensors> Plan::draw_weights(Tile tile) const {
  std::vector<Tensors> weights;
  if (!draws_weights()) return weights;
  BlockDraws block{{tile.first_sample, tile.first_sample + tile.n_samples}};
  if (std::exchange(tile.n_samples, 1) > 1) tile.block = &block;
  for (; tile.first_sample < block.samples.end; ++tile.first_sample)
    weights.push_back(drawn.run({}, tile));
  return weights;
}

Tensors Plan::run_sampled(const Tensors& boundary, const std::vector<Tensors>& weights,
                          Tile tile) const {
  if (!draws_weights()) return sampled.run(boundary, tile);
  tile.n_samples = 1;
  std::vector<Tensors> samples(sampled.graph().outputs.size());
  for (const Tensors& own : weights) {
    Tensors inputs = boundary;
    inputs.insert(inputs.end(), own.begin(), own.end());
    const Tensors outputs = sampled.run(inputs, tile);
    for (size_t i = 0; i < outputs.size(); ++i) samples[i].push_back(outputs[i]);
    ++tile.first_sample;
  }
  return collect(samples, [](const Tensors& output) { return at::stack(output, 1).flatten(0, 1); });
}

Tensors Plan::run_tail(Tensors sampled_outputs, int64_t part, const Tile& tile) const {
  if (!parts.divides_rows()) return sampled_outputs;
  return tail.run({sampled_outputs[0].narrow(1, parts.first_token(part), parts.length)}, tile);
}

Plan make_plan(const Analysis& analysis, PlanRequest request) {
  if (request.rewrites == Rewrites::kNone || !analysis.runs_alone.empty())
    return plan_without_rewrites(analysis);
  if (request.rewrites != Rewrites::kAll) request.kernels = {};
  Plan plan{request.rewrites};
  plan.arithmetic = request.arithmetic;
  plan.fuses_statistics = request.kernels.has(Kernel::kStatistics);
  Graph graph = analysis.graph;
  Cost tail_cost;
  if (auto cut = request.may_divide_rows ? cut_tail(graph) : std::nullopt) {
    graph = observed("cut_tail", std::move(cut->body));
    plan.parts = cut->parts;
    plan.tail = Program(renumber(lower(observed("cut_tail", cut->tail), request)));
    tail_cost = estimate_cost(cut->tail);
    request.has_last_layers = false;
  }
  if (request.rewrites == Rewrites::kAll) {
    if (auto trimmed = trim_padding(graph, request.ignores_padding)) {
      graph = observed("trim_padding", std::move(trimmed->graph));
      plan.trimming = trimmed->trimming;
    }
    graph = share_more(std::move(graph), request);
  }
  plan.takes_one_sample = std::ranges::any_of(
      graph.nodes, [](const Node& node) { return node.site && !node.site->stream.layout; });

  const SplitGraph parts = split(graph);
  plan.shared_cost = estimate_cost(parts.shared);
  plan.sampled_cost = estimate_cost(parts.sampled);
  Graph sampled = lower(observed("split", parts.sampled), request);
  // A GPU's tiles hold a whole batch, and replay their draws.
  if (plan.takes_one_sample && request.device.is_cpu() && request.rewrites == Rewrites::kAll) {
    plan.drawn = Program(renumber(hoist_drawn_weights(sampled)));
    for (const ValueId weight : plan.drawn.graph().outputs)
      plan.drawn_bytes += plan.drawn.graph().types[weight].n_bytes();
    plan.takes_one_sample = !plan.draws_weights();
  }
  plan.sampled = Program(renumber(sampled));
  request.has_last_layers &= std::ranges::none_of(
      parts.sampled.nodes, [](const Node& node) { return family_of(node) == Family::kProduct; });
  plan.shared = Program(renumber(lower(observed("split", parts.shared), request)));
  if (request.kernels.has(Kernel::kChains))
    plan.plain_sites = find_plain_sites(plan.sampled.graph(), request);
  plan.sampled_cost.peak_bytes =
      std::max(estimate_cost(plan.sampled.graph()).peak_bytes, tail_cost.peak_bytes);
  plan.sampled_cost.flops += tail_cost.flops * static_cast<double>(plan.parts.size());
  plan.sampled_cost.weight_bytes += tail_cost.weight_bytes;
  plan.shares_work_in_tile = std::ranges::any_of(plan.sampled.graph().nodes, [](const Node& node) {
    return node.is_any(
        {"dropcast::masked_linear", "dropcast::channel_mix", "dropcast::mix_channels"});
  });
  return plan;
}

}  // namespace dropcast
