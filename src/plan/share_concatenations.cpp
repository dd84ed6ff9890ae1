// A convolution of concatenated channels is the sum of one convolution for each part. Where a part
// is shared, as a U-Net's skip connection is, so is its convolution.

#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {

Graph share_concatenations(const Graph& graph) {
  const Links links(graph);
  const std::vector<bool> is_sampled = find_sampled(graph);
  const auto is_shared = [&](const Operand& part) { return !is_sampled[part.value]; };
  return rewrite(graph, [&](const Node& node, Graph& result) {
    const Node* cat = node.is("convolution") ? links.producer(node.args[0], {"cat"}) : nullptr;
    if (cat == nullptr || cat->number_arg("dim") != 1 || node.number_arg("groups") != 1 ||
        node.number_arg("transposed") != 0 || !is_sampled[cat->output()]) {
      return false;
    }
    const at::Tensor weight = weight_of(graph, node.args[1]);
    const std::vector<Operand>& parts = cat->args[0].items;
    if (!weight.defined() || weight.element_size() < 4 ||
        weight.scalar_type() != graph.type(node).dtype || parts.size() != 2 ||
        std::ranges::none_of(parts, is_shared)) {
      return false;
    }
    std::vector<Operand> sums;
    int64_t first = 0;
    for (const Operand& part : parts) {
      const int64_t n_channels = graph.type(part).shape[1];
      std::vector<Operand> args = node.args;
      args[0] = part;
      args[1] =
          add_weight_of(result, node, "part", weight.narrow(1, first, n_channels).contiguous());
      first += n_channels;
      if (!is_shared(part)) args[2] = {};
      // The sampled part comes first, so that the sum can be written over it.
      sums.insert(is_shared(part) ? sums.end() : sums.begin(),
                  result.append(node, node.op, args, graph.type(node)));
    }
    return replace(result, node, aten_op("add.Tensor"), sums);
  });
}

}  // namespace dropcast
