// A convolution of concatenated channels is the sum of one convolution for each part. Where a part
// is shared, as a U-Net's skip connection is, so is its convolution.

#include "plan/edit.h"
#include "plan/rewrites.h"

namespace dropcast {

Graph share_concatenations(const Graph& graph, Facts& facts) {
  const Links links(graph);
  const std::vector<bool> is_sampled = find_sampled(graph);
  return prune(rewrite(graph, [&](const Node& node, Graph& result) {
    const Node* cat = node.is_any({"conv1d", "conv2d", "conv3d"})
                          ? links.producer(node.args[0], {"cat", "concat"})
                          : nullptr;
    if (cat == nullptr || cat->arg("dim").number() != 1 || node.arg("groups").number() != 1 ||
        !is_sampled[cat->output()])
      return false;
    const Fact output = facts[node.output()];
    const at::Tensor weight = weight_of(graph, node.args[1]);
    const std::vector<Operand>& parts = cat->args[0].items;
    const auto is_shared = [&](const Operand& part) { return !is_sampled[part.value]; };
    const auto is_plain = [&](const Operand& part) {
      return facts[part.value].shape.size() == output.shape.size() &&
             facts[part.value].dtype == output.dtype;
    };
    if (!weight.defined() || weight.dim() != std::ssize(output.shape) ||
        weight.element_size() < 4 || parts.size() != 2 || std::ranges::none_of(parts, is_shared) ||
        !std::ranges::all_of(parts, is_plain)) {
      return false;
    }
    std::vector<Operand> sums;
    int64_t first = 0;
    for (const Operand& part : parts) {
      const int64_t n_channels = facts[part.value].shape[1];
      std::vector<Operand> args = node.args;
      args[0] = part;
      args[1] = add_weight(
          result, node.name + ".part",
          weight.narrow(1, std::exchange(first, first + n_channels), n_channels).contiguous());
      if (!is_shared(part)) args[2] = {};
      // The sampled part comes first, so that the sum can be written over it.
      sums.insert(is_shared(part) ? sums.end() : sums.begin(), result.append(node, node.op, args));
      facts.values.resize(result.n_values);
      facts.values[result.nodes.back().output()] = output;
    }
    return replace(result, node, aten_op("add.Tensor"), sums);
  }));
}

}  // namespace dropcast
