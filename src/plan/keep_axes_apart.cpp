// `nn.MultiheadAttention` merges the rows with the heads, permutes, and splits them again. That
// merge copies its input. With the split before the permutation, all of it is a view.

#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// A size as a factor, and the powers of the batch size and of the length.
using Size = std::array<int64_t, 3>;

std::vector<Size> sizes_in_any_tile(const Graph& graph, const Node& node) {
  return collect(sizes_of(graph.type(node), graph.full_length).items, [](const Operand& size) {
    const Extent extent = size.extent ? *size.extent : Extent{size.constant.toInt()};
    return Size{extent.factor, extent.has_rows ? 1 : 0, extent.has_length ? 1 : 0};
  });
}

/// For each axis of `whole`, those of `split` that it has become, if it only splits axes.
std::optional<std::vector<Range>> find_parts(const std::vector<Size>& whole,
                                             const std::vector<Size>& split) {
  std::vector<Range> parts;
  int64_t next = 0;
  for (const Size& size : whole) {
    const int64_t first = next;
    for (Size taken{1, 0, 0}; taken != size; ++next) {
      if (next == std::ssize(split)) return std::nullopt;
      taken = {taken[0] * split[next][0], taken[1] + split[next][1], taken[2] + split[next][2]};
    }
    parts.push_back({first, next});
  }
  return next == std::ssize(split) ? std::optional(parts) : std::nullopt;
}

}  // namespace

Graph keep_axes_apart(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu()) return graph;
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    const Node* permute = node.is("reshape") ? links.producer(node.args[0], {"permute"}) : nullptr;
    const Node* merge =
        permute != nullptr ? links.producer(permute->args[0], {"reshape"}) : nullptr;
    if (merge == nullptr || links.only_user(merge->output()) != permute ||
        links.only_user(permute->output()) != &node)
      return false;
    const auto parts =
        find_parts(sizes_in_any_tile(graph, *permute), sizes_in_any_tile(graph, node));
    const auto order = permute->args[1].integers();
    if (!parts || !order) return false;
    const Type& type = graph.type(node);
    Type before = type.with_shape({});
    Shape sources(type.rank());  // For each axis of the result, that of `before`.
    for (int64_t merged = 0; merged < std::ssize(*order); ++merged) {
      const Range part = parts->at(std::ranges::find(*order, merged) - order->begin());
      for (int64_t axis = part.begin; axis < part.end; ++axis) {
        sources[axis] = before.rank();
        before.shape.push_back(type.shape[axis]);
      }
    }
    if (type.rows) before.rows = Layout{sources[type.rows->axis], type.rows->before};
    for (const Layout& length : type.lengths)
      before.add_length({sources[length.axis], length.before});
    return replace(
        result, node, permute->op,
        {append_resized(result, node, "reshape", merge->args[0], before), to_operand(sources)});
  });
}

}  // namespace dropcast
