// A convolution of concatenated channels is the sum of one convolution for each part. Where a part
// is shared, as a U-Net's skip connection is, so is its convolution. A GPU also gains by not
// writing the concatenation.

#include "kernels/gpu_layers.h"
#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

class PartConvolver {
 public:
  PartConvolver(const Graph& graph, const PlanRequest& request)
      : graph_(graph),
        links_(graph),
        is_sampled_(find_sampled(graph)),
        is_on_gpu_(request.kernels.has(Kernel::kChains)) {}

  bool operator()(const Node& node, Graph& result) const {
    const Node* cat = node.is("convolution") ? links_.producer(node.args[0], {"cat"}) : nullptr;
    if (cat == nullptr || cat->number_arg("dim") != 1 || node.number_arg("groups") != 1 ||
        node.number_arg("transposed") != 0) {
      return false;
    }
    const at::Tensor weight = weight_of(graph_, node.args[1]);
    if (!weight.defined() || weight.element_size() < 4 ||
        weight.scalar_type() != graph_.type(node).dtype || !pays(node, *cat)) {
      return false;
    }
    // The sampled terms come first, so that the sum can be written over one of them.
    std::vector<Operand> sampled;
    std::vector<Operand> shared;
    at::Tensor constant;
    const std::vector<Operand>& parts = cat->args[0].items;
    const auto biased =
        std::ranges::find_if(parts, std::bind_front(&PartConvolver::is_shared, this));
    int64_t first = 0;
    for (auto part = parts.begin(); part != parts.end(); ++part) {
      const at::Tensor own = weight.narrow(1, first, graph_.type(*part).shape[1]).contiguous();
      first += own.size(1);
      std::vector<Operand> args = node.args;
      args[0] = without_bias(*part, *cat, node, own, result, constant);
      args[1] = add_weight_of(result, node, "part", own);
      if (part != (biased == parts.end() ? parts.begin() : biased)) args[2] = {};
      (is_shared(*part) ? shared : sampled)
          .push_back(result.append(node, node.op, args, graph_.type(node)));
    }
    if (constant.defined()) shared.push_back(add_weight_of(result, node, "of a bias", constant));
    if (!shared.empty()) sampled.push_back(append_sum(result, node, shared));
    append_sum(result, node, sampled);
    result.nodes.back().outputs = node.outputs;
    return true;
  }

 private:
  bool is_shared(const Operand& part) const { return !is_sampled_[part.value]; }

  bool pays(const Node& node, const Node& cat) const {
    const std::vector<Operand>& parts = cat.args[0].items;
    if (parts.size() < 2 || std::ranges::any_of(parts, [&](const Operand& part) {
          const Type& type = graph_.type(part);
          return type.numel() == 0 || type.rows != graph_.type(cat).rows ||
                 type.dtype != graph_.type(cat).dtype;
        }))
      return false;
    if (parts.size() == 2 && is_shared(parts[0]) != is_shared(parts[1])) return true;
    // Each further part writes and reads the result once more.
    return is_on_gpu_ && links_.only_user(cat.output()) == &node &&
           (std::ssize(parts) - 1) * graph_.type(node).numel() <= graph_.type(cat).numel();
  }

  /// On a GPU, adding the bias of the convolution that gives a part would take a pass of its own.
  /// What it adds after `layer` is a constant.
  Operand without_bias(const Operand& part, const Node& cat, const Node& layer,
                       const at::Tensor& weight, Graph& result, at::Tensor& constant) const {
    const Node* before = links_.producer(part, {"convolution"});
    const Type& type = graph_.type(part);
    if (!is_on_gpu_ || before == nullptr || links_.only_user(part.value) != &cat ||
        links_.only_user(cat.output()) != &layer || !type.lengths.empty() ||
        !type.has_rows_first() || !weight_of(graph_, before->args[2]).defined()) {
      return part;
    }
    Shape shape(type.rank(), 1);
    shape[1] = -1;
    const at::Tensor biases = weight_of(graph_, before->args[2]).reshape(shape).expand(type.shape);
    const auto sizes = [&](const char* name) { return *layer.arg(name).integers(); };
    const at::Tensor term = channels_last(
        at::convolution(biases.contiguous(), weight, {}, sizes("stride"), sizes("padding"),
                        sizes("dilation"), false, sizes("output_padding"), 1));
    constant = constant.defined() ? constant + term : term;
    std::vector<Operand> args = before->args;
    args[2] = {};
    return result.append(*before, before->op, args, type);
  }

  Operand append_sum(Graph& result, const Node& node, const std::vector<Operand>& terms) const {
    Operand sum = terms[0];
    for (size_t i = 1; i < terms.size(); ++i)
      sum = result.append(node, aten_op("add.Tensor"), {sum, terms[i]}, graph_.type(node));
    return sum;
  }

  const Graph& graph_;
  Links links_;
  std::vector<bool> is_sampled_;
  bool is_on_gpu_;
};

}  // namespace

Graph share_concatenations(const Graph& graph, const PlanRequest& request) {
  return rewrite(graph, PartConvolver(graph, request));
}

}  // namespace dropcast
