// A frozen BatchNorm after a convolution or a linear layer becomes part of its weights.

#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

std::optional<std::pair<at::Tensor, at::Tensor>> frozen_affine(const Graph& graph,
                                                               const Node& norm) {
  const auto epsilon = norm.number_arg("eps");
  if (!epsilon || norm.arg("running_var").is_none() || norm.number_arg("use_input_stats") == 1 ||
      !std::all_of(norm.args.begin() + 1, norm.args.begin() + 5, [&](const Operand& operand) {
        return operand.is_none() || graph.weights.contains(operand.value);
      })) {
    return std::nullopt;
  }
  const auto as_double = [&](const char* name, double absent) {
    return norm.arg(name).is_none() ? at::scalar_tensor(absent, at::kDouble)
                                    : weight_of(graph, norm.arg(name)).to(at::kDouble);
  };
  const at::Tensor scale = as_double("weight", 1) / (as_double("running_var", 1) + *epsilon).sqrt();
  return std::pair(scale, as_double("bias", 0) - as_double("running_mean", 0) * scale);
}

Graph fold_batch_norms(const Graph& graph) {
  const Links links(graph);
  return rewrite(graph, [&](const Node& norm, Graph& result) {
    const Node* layer =
        norm.is("batch_norm") ? links.producer(norm.args[0], {"convolution", "linear"}) : nullptr;
    if (layer == nullptr || links.only_user(layer->output()) != &norm ||
        layer->number_arg("transposed") == 1) {
      return false;
    }
    const auto affine = frozen_affine(graph, norm);
    const at::Tensor weight = weight_of(graph, layer->args[1]);
    const at::Tensor bias = weight_of(graph, layer->args[2]);
    const Type& value = graph.type(*layer);
    if (!affine || !weight.defined() || bias.defined() == layer->args[2].is_none() ||
        weight.element_size() < 4 || weight.dim() != value.rank() ||
        value.dtype != weight.scalar_type()) {
      return false;
    }
    const auto [scale, offset] = *affine;
    std::vector<Operand> args = layer->args;
    args[1] = add_weight_of(result, *layer, "folded",
                            (weight.movedim(0, -1) * scale.to(value.dtype)).movedim(-1, 0));
    args[2] = add_weight_of(result, *layer, "folded bias",
                            (bias.defined() ? bias * scale + offset : offset).to(value.dtype));
    return replace(result, norm, layer->op, args);
  });
}

}  // namespace dropcast
