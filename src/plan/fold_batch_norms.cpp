// A frozen BatchNorm after a convolution or a linear layer becomes part of its weights.

#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph fold_batch_norms(const Graph& graph) {
  const Links links(graph);
  const auto is_known = [&](const Operand& operand) {
    return operand.is_none() || graph.weights.contains(operand.value);
  };
  const auto as_double = [&](const Operand& operand, double absent) {
    return operand.is_none() ? at::scalar_tensor(absent, at::kDouble)
                             : weight_of(graph, operand).to(at::kDouble);
  };
  return rewrite(graph, [&](const Node& norm, Graph& result) {
    if (!norm.is("batch_norm") ||
        !std::all_of(norm.args.begin() + 1, norm.args.begin() + 5, is_known)) {
      return false;
    }
    const Node* layer = links.producer(norm.args[0], {"convolution", "linear"});
    if (layer == nullptr || links.only_user(layer->output()) != &norm ||
        layer->number_arg("transposed") == 1 || !is_known(layer->args[1]) ||
        !is_known(layer->args[2])) {
      return false;
    }
    const at::Tensor weight = weight_of(graph, layer->args[1]);
    const Type& value = graph.type(*layer);
    if (weight.element_size() < 4 || weight.dim() != value.rank() ||
        value.dtype != weight.scalar_type()) {
      return false;
    }
    const double epsilon = norm.arg("eps").number().value_or(0);
    const at::Tensor scale =
        as_double(norm.arg("weight"), 1) / (as_double(norm.arg("running_var"), 1) + epsilon).sqrt();
    const at::Tensor bias =
        (as_double(layer->args[2], 0) - as_double(norm.arg("running_mean"), 0)) * scale +
        as_double(norm.arg("bias"), 0);
    std::vector<Operand> args = layer->args;
    args[1] = add_weight_of(result, *layer, "folded",
                            (weight.movedim(0, -1) * scale.to(value.dtype)).movedim(-1, 0));
    args[2] = add_weight_of(result, *layer, "folded bias", bias.to(value.dtype));
    return replace(result, norm, layer->op, args);
  });
}

}  // namespace dropcast
