#include "plan/head.h"

#include "kernels/dense.h"
#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

bool treats_tokens_alike(const Graph& graph, const Node& node) {
  const auto is_same_for_all = [&](ValueId value) {
    const at::Tensor weight = weight_of(graph, Operand::of(value));
    return weight.defined() && (node.is("linear") || weight.dim() == 0 ||
                                (weight.dim() <= 3 && weight.numel() == weight.size(-1)));
  };
  const std::vector<ValueId> inputs = node.inputs();
  if (node.site || node.autocast || node.outputs.size() != 1 || node.args.empty() ||
      !node.args[0].is_value() || !std::all_of(inputs.begin() + 1, inputs.end(), is_same_for_all))
    return false;
  if (node.is("linear")) return weight_of(graph, node.args[1]).dim() == 2;
  const double axis = node.number_arg("dim").value_or(0);
  return family_of(node) == Family::kPointwise ||
         node.is_any({"to", "contiguous", "alias", "add_", "mul_", "div_"}) ||
         (node.is("log_softmax") && (axis == -1 || axis == 2));
}

}  // namespace

Head Head::cut(Graph& graph) {
  const Links links(graph);
  if (graph.outputs.size() != 1 || !links.users(graph.outputs[0]).empty()) return {};
  Graph rest = graph.without_nodes();
  const Node* node = links.producer(Operand::of(graph.outputs[0]));
  for (;; node = links.producer(node->args[0])) {
    // Another user might write to the value.
    if (node == nullptr || !treats_tokens_alike(graph, *node) ||
        links.only_user(node->args[0].value) != node)
      return {};
    if (node->is("linear")) break;
    rest.nodes.insert(rest.nodes.begin(), *node);
  }
  rest.inputs = {node->output()};
  Head head;
  head.weight_ = weight_of(graph, node->args[1]);
  head.bias_ = weight_of(graph, node->args[2]);
  head.rest_ = Program(prune(rest));
  graph.outputs = {node->args[0].value};
  std::erase_if(graph.nodes, [&, first = node->output()](const Node& other) {
    return !other.outputs.empty() &&
           (other.output() == first ||
            std::ranges::count(rest.nodes, other.output(), &Node::output) > 0);
  });
  graph = prune(graph);
  return head;
}

void Head::prepare() {
  if (!is_cut() || !weight_.is_cpu() || weight_.scalar_type() != at::kFloat) return;
  const at::Tensor prepared = prepare_linear(weight_);
  if (prepared.defined() && prepared.is_mkldnn()) prepared_ = prepared;
}

at::Tensor Head::run(const at::Tensor& features) const {
  if (!is_cut()) return features.clone();
  const at::NoTF32Guard true_float32;
  const at::Tensor logits = prepared_.defined()
                                ? run_linear(features, prepared_, bias_)
                                : at::linear(features.to(weight_.scalar_type()), weight_, bias_);
  return rest_.run({logits.unsqueeze(0)}, {features.device(), 1})[0][0].to(at::kFloat);
}

}  // namespace dropcast
