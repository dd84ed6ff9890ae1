#include "plan/rewrites.h"

#include "model/edit.h"
#include "plan/observer.h"
#include "support/errors.h"

namespace dropcast {

std::optional<std::pair<at::Tensor, at::Tensor>> constant_weights(const Graph& graph,
                                                                  const Node& layer) {
  const at::Tensor weight = weight_of(graph, layer.arg("weight"));
  if (graph.type(layer).dtype != at::kFloat || !weight.defined() || weight.dim() < 2 ||
      weight.scalar_type() != at::kFloat || weight.numel() == 0) {
    return std::nullopt;
  }
  const at::Tensor bias = layer.arg("bias").is_none()
                              ? at::zeros({weight.size(0)}, weight.options())
                              : weight_of(graph, layer.arg("bias"));
  if (!bias.defined() || bias.sizes() != Shape{weight.size(0)}) return std::nullopt;
  return std::pair(weight, bias.contiguous());
}

std::optional<Convolution> as_convolution(const Graph& graph, const Node& node) {
  if (!node.is("convolution") || graph.type(node).rank() != 4 || node.number_arg("transposed") != 0)
    return std::nullopt;
  const auto weights = constant_weights(graph, node);
  if (!weights) return std::nullopt;
  const auto pair = [&](const char* name) { return *as_pair(node.arg(name).integers()); };
  return Convolution{weights->first,  weights->second,  pair("stride"),
                     pair("padding"), pair("dilation"), node.arg("groups").constant.toInt()};
}

std::vector<Operand> convolution_args(Graph& graph, const Node& node, const Operand& input,
                                      const at::Tensor& prepared, const Convolution& convolution) {
  return {input,
          add_weight_of(graph, node, "prepared", prepared),
          node.arg("weight"),
          add_weight_of(graph, node, "bias", convolution.bias),
          node.arg("stride"),
          node.arg("padding"),
          node.arg("dilation"),
          node.arg("groups"),
          number(convolution.has_relu)};
}

Convolution read_convolution(const Stack& args) {
  const auto pair = [&](size_t position) { return *as_pair(args[position].toIntVector()); };
  return {args[2].toTensor(), args[3].toTensor(), pair(4), pair(5), pair(6),
          args[7].toInt(),    args[8].toBool()};
}

Operand add_weight_of(Graph& graph, const Node& layer, std::string_view form, at::Tensor tensor) {
  return add_weight(graph, fmt::format("{}, {}", graph.weights.at(layer.args[1].value).name, form),
                    std::move(tensor));
}

Graph rewrite_with_relu(const Graph& graph,
                        const std::function<bool(const Node&, bool has_relu, Graph&)>& rule) {
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (links.only_user(node.output(), {"relu"}) != nullptr && !node.is("relu")) return false;
    const Node* layer = node.is("relu") ? links.producer(node.args[0]) : nullptr;
    if (layer == nullptr || links.only_user(layer->output()) != &node)
      return rule(node, false, result);
    return rule(layer->derive(layer->op, layer->args, node.outputs), true, result);
  });
}

bool replace_with_site(Graph& graph, const Node& origin, const Site& site, OpPtr op,
                       std::vector<Operand> args) {
  replace(graph, origin, std::move(op), std::move(args));
  graph.nodes.back().site = site;
  return true;
}

std::optional<Operand> unrepeated(const Graph& graph, const Links& links, const Operand& operand,
                                  const Type& type) {
  const Node* repeat = links.producer(operand, {"dropcast::repeat"});
  if (repeat == nullptr || !type.has_rows_first() || graph.type(operand).rank() != type.rank())
    return std::nullopt;
  return repeat->args[0];
}

Graph share_more(Graph graph, const PlanRequest& request) {
  graph = observed("fold_batch_norms", prune(fold_batch_norms(graph)));
  graph = observed("delay_sites", delay_sites(graph));
  graph = observed("share_gates", prune(share_gates(graph, request)));
  return observed("share_concatenations", prune(share_concatenations(graph, request)));
}

Graph lower(Graph graph, const PlanRequest& request) {
  // The precision is the user's choice, and no rewrite of ours.
  if (request.rewrites != Rewrites::kAll) return prune(lower_precision(graph, request));
  for (const auto& [name, pass] : {std::pair{"fuse_masked_layers", &fuse_masked_layers},
                                   {"mix_channels", &mix_channels},
                                   {"fuse_attention", &fuse_attention},
                                   {"merge_linears", &merge_linears},
                                   {"fuse_relus", &fuse_relus},
                                   {"scale_group_norms", &scale_group_norms},
                                   {"use_gpu_kernels", &use_gpu_kernels},
                                   {"split_products", &split_products},
                                   {"lower_precision", &lower_precision},
                                   {"keep_axes_apart", &keep_axes_apart},
                                   {"use_cpu_kernels", &use_cpu_kernels},
                                   {"fuse_chains", &fuse_chains},
                                   {"stack_lines", &stack_lines}}) {
    graph = observed(name, prune(pass(graph, request)));
  }
  return graph;
}

}  // namespace dropcast
