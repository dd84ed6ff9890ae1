// In 16 bits, cuDNN adds a convolution's bias and residual, and applies its ReLU, as it writes.

#include "gpu/format.h"
#include "model/edit.h"
#include "model/traits.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// The convolution with constant weights that gives the operand to `user` alone, if any.
const Node* own_convolution(const Graph& graph, const Links& links, const Node& user,
                            const Operand& operand) {
  const Node* layer = links.producer(operand, {"convolution"});
  return layer != nullptr && links.only_user(operand.value) == &user && !layer->autocast &&
                 layer->number_arg("transposed") == 0 && graph.type(*layer) == graph.type(user) &&
                 constant_weights(graph, *layer)
             ? layer
             : nullptr;
}

bool is_plain_sum(const Graph& graph, const Node& node) {
  return node.is("add") && node.number_arg("alpha") == 1 &&
         graph.type(node.args[0]) == graph.type(node) &&
         graph.type(node.args[1]) == graph.type(node);
}

/// Of two convolutions that are added, one takes both biases, so the other's result is not touched.
Graph merge_biases(const Graph& graph) {
  const Links links(graph);
  Graph result = graph;
  for (const Node& sum : graph.nodes) {
    if (!is_plain_sum(graph, sum)) continue;
    const Node* first = own_convolution(graph, links, sum, sum.args[0]);
    const Node* second = own_convolution(graph, links, sum, sum.args[1]);
    if (first == nullptr || second == nullptr || second->arg("bias").is_none()) continue;
    const at::Tensor bias = constant_weights(graph, *first)->second;
    const at::Tensor other = weight_of(graph, second->arg("bias"));
    result.nodes[first - graph.nodes.data()].arg("bias") =
        add_weight_of(result, *first, "both biases", bias + other);
    result.nodes[second - graph.nodes.data()].arg("bias") = {};
  }
  return result;
}

/// The channels are those that cuDNN has fused kernels for.
bool can_fuse_relu(const Graph& graph, const Node& layer) {
  const Type& type = graph.type(layer);
  const int64_t n_inputs = graph.type(layer.args[0]).shape[1];
  return layer.number_arg("groups") == 1 && type.shape[1] % kVector == 0 &&
         (n_inputs % kVector == 0 || n_inputs == 3) && (!type.rows || type.rows->axis == 0);
}

}  // namespace

Graph fuse_relus(const Graph& given, const PlanRequest& request) {
  if (!request.kernels.has(Kernel::kChains)) return given;
  Graph graph = merge_biases(given);
  if (!request.kernels.has(Kernel::kFusedRelu) || !is_16_bits(request.arithmetic)) return graph;
  const Links links(graph);
  const std::vector<bool> is_last = find_last_layers(graph, request);
  return rewrite(graph, [&](const Node& relu, Graph& result) {
    if (!relu.is("relu")) return false;
    // Where a chain follows anyway, it does this for nothing.
    const Node* next = links.only_user(relu.output());
    if (next != nullptr &&
        (family_of(*next) == Family::kPointwise || family_of(*next) == Family::kNorm))
      return false;
    const Node* layer = own_convolution(graph, links, relu, relu.args[0]);
    Operand residual;
    if (const Node* sum = links.producer(relu.args[0]);
        sum != nullptr && links.only_user(sum->output()) == &relu && is_plain_sum(graph, *sum)) {
      const int side = own_convolution(graph, links, *sum, sum->args[0]) != nullptr ? 0 : 1;
      layer = own_convolution(graph, links, *sum, sum->args[side]);
      residual = sum->args[1 - side];
    }
    if (layer == nullptr || is_last[layer->output()] || !can_fuse_relu(graph, *layer) ||
        links.producer(residual, {"dropcast::repeat"}) != nullptr) {
      return false;
    }
    std::vector<Operand> args = convolve_args(result, *layer);
    args.push_back(add_weight_of(result, *layer, "bias", constant_weights(graph, *layer)->second));
    args.push_back(residual);
    return replace(result, relu, convolve_relu_op(), args);
  });
}

}  // namespace dropcast
