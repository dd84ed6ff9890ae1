#include "canonical/views.h"

#include <algorithm>
#include <numeric>

#include "model/edit.h"
#include "model/frame.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// The positions `start + i * step` along one axis, of which the part's `shape` has the count.
struct Part {
  int64_t axis = 0;
  int64_t start = 0;
  int64_t step = 1;
  Shape shape;

  std::vector<Operand> args() const {
    const int64_t end = shape[axis] == 0 ? start : start + (shape[axis] - 1) * step + 1;
    return {number(axis), number(start), number(end), number(step)};
  }
};

/// The node's results for a first argument of that shape, which holds no numbers.
Tensors run_on_meta(const Graph& graph, Node node, const Shape& shape) {
  node.autocast.reset();
  return Program(graph_of(graph, node)).run({at::empty(shape, at::kMeta)}, {at::kMeta});
}

/// For each axis of the result, the axis of the argument. Distinct sizes show that.
Shape read_permutation(const Graph& graph, const Node& node) {
  Shape sizes(graph.type(node.args[0]).rank());
  std::iota(sizes.begin(), sizes.end(), 1);
  return collect(run_on_meta(graph, node, sizes)[0].sizes(), [](int64_t size) { return size - 1; });
}

/// Each op that slices has its own rules for odd arguments, so its views say what it does.
std::vector<Part> read_parts(const Graph& graph, const Node& node) {
  const Shape& whole = graph.type(node.args[0]).shape;
  const int64_t axis = axis_of(node.arg("dim"), std::ssize(whole));
  Shape line(whole.size(), 1);
  line[axis] = whole[axis];
  return collect(run_on_meta(graph, node, line), [&](const at::Tensor& view) {
    const bool keeps_axis = view.dim() == std::ssize(whole);
    Part part{axis, view.storage_offset(), keeps_axis ? view.stride(axis) : 1, whole};
    part.shape[axis] = keeps_axis ? view.size(axis) : 1;
    if (part.shape[axis] < 2) part.step = 1;
    return part;
  });
}

bool is_plain_slice(const Node& node) {
  return family_of(node) == Family::kSlice && node.inputs().size() == 1;
}

Operand append_slice(Graph& graph, const Node& origin, const Operand& value, const Part& part) {
  if (part.shape == graph.type(value).shape) return value;
  std::vector<Operand> args = part.args();
  args.insert(args.begin(), value);
  return graph.append(origin, aten_op("slice.Tensor"), args,
                      graph.type(value).with_shape(part.shape));
}

Operand append_scatter(Graph& graph, const Node& origin, const Operand& base, const Part& part,
                       const Operand& content) {
  Operand source = append_cast(graph, origin, append_reshape(graph, origin, content, part.shape),
                               graph.type(base).dtype);
  if (part.shape == graph.type(base).shape) return source;
  std::vector<Operand> args = part.args();
  args.insert(args.begin(), {base, source});
  return graph.append(origin, aten_op("slice_scatter"), args, graph.type(base));
}

/// `slice_scatter` or `select_scatter`, whose later arguments are those of the view it undoes.
Operand append_scatter(Graph& graph, const Node& node) {
  Node view = node;
  view.args.erase(view.args.begin() + 1);
  view.op = aten_op(node.is("slice_scatter") ? "slice.Tensor" : "select.int");
  return append_scatter(graph, node, node.args[0], read_parts(graph, view)[0], node.args[1]);
}

/// `repeat` and `tile` put the copies of an axis end to end, `repeat_interleave` side by side.
Operand append_copies(Graph& graph, const Node& node) {
  const Type& whole = graph.type(node);
  Shape given = graph.type(node.args[0]).shape;
  given.insert(given.begin(), whole.shape.size() - given.size(), 1);
  Shape single;
  Shape copies;
  for (int64_t axis = 0; axis < whole.rank(); ++axis) {
    const int64_t n_copies = whole.shape[axis] / given[axis];
    const auto add_copies = [&] {
      single.push_back(1);
      copies.push_back(n_copies);
    };
    if (n_copies > 1 && !node.is("repeat_interleave")) add_copies();
    single.push_back(given[axis]);
    copies.push_back(given[axis]);
    if (n_copies > 1 && node.is("repeat_interleave")) add_copies();
  }
  return append_resized(graph, node, "expand", append_reshape(graph, node, node.args[0], single),
                        whole.with_shape(copies));
}

Operand append_joined(Graph& graph, const Node& node) {
  const Type& whole = graph.type(node);
  const int64_t axis = axis_of(node.arg("dim"), whole.rank());
  std::vector<Operand> parts;
  for (const Operand& part : node.args[0].items) {
    if (graph.type(part).numel() == 0) continue;
    Shape shape = whole.shape;
    shape[axis] = node.is("stack") ? 1 : graph.type(part).shape[axis];
    parts.push_back(
        append_cast(graph, node, append_reshape(graph, node, part, shape), whole.dtype));
  }
  if (parts.size() == 1) return parts[0];
  return graph.append(node, aten_op("cat"), {tensor_list(parts), number(axis)}, whole);
}

/// The node's results, each in some shape with the right elements in the right order.
std::vector<Operand> append_elements(Graph& graph, const Node& node) {
  const Operand& self = node.args[0];
  if (family_of(node) == Family::kReshape && node.outputs.size() == 1 && self.is_value())
    return {self};
  if (family_of(node) == Family::kPermute)
    return {append_permute(graph, node, self, read_permutation(graph, node))};
  if (is_plain_slice(node)) {
    return collect(read_parts(graph, node),
                   [&](const Part& part) { return append_slice(graph, node, self, part); });
  }
  if (node.is_any({"slice_scatter", "select_scatter"})) return {append_scatter(graph, node)};
  if (node.is_any({"expand", "expand_as", "broadcast_to", "broadcast_tensors"})) {
    std::vector<Operand> results;
    results.reserve(node.outputs.size());
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      results.push_back(append_resized(graph, node, "expand", self.is_list() ? self.items[i] : self,
                                       graph.types[node.outputs[i]]));
    }
    return results;
  }
  if (graph.type(node).numel() == 0) return {};
  if (node.is_any({"repeat", "tile"}) ||
      (node.is("repeat_interleave") && node.number_arg("repeats") && node.number_arg("dim"))) {
    return {append_copies(graph, node)};
  }
  if (node.is_any({"cat", "concat", "concatenate", "stack"})) return {append_joined(graph, node)};
  return {};
}

}  // namespace

std::vector<Operand> append_rearrangement(Graph& graph, const Node& node) {
  if (node.inputs().empty()) return {};
  std::vector<Operand> results = append_elements(graph, node);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = append_reshape(graph, node, results[i], graph.types[node.outputs[i]].shape);
  return results;
}

std::optional<Operand> append_inverse(Graph& graph, const Node& view, size_t index,
                                      const Operand& content) {
  const Type& base = graph.type(view.args[0]);
  if (is_plain_slice(view))
    return append_scatter(graph, view, view.args[0], read_parts(graph, view)[index], content);
  if (family_of(view) == Family::kPermute) {
    const Shape order = read_permutation(graph, view);
    Shape back(order.size());
    for (int64_t axis = 0; axis < std::ssize(order); ++axis) back[order[axis]] = axis;
    return append_permute(graph, view, content, back);
  }
  const bool keeps_order = family_of(view) == Family::kReshape ||
                           view.is_any({"alias", "detach", "contiguous", "to", "type_as",
                                        "lift_fresh", "expand", "expand_as"});
  if (!keeps_order || base.numel() != graph.type(content).numel()) return std::nullopt;
  return append_reshape(graph, view, content, base.shape);
}

Operand append_reshape(Graph& graph, const Node& origin, const Operand& value, Shape shape) {
  return append_resized(graph, origin, "reshape", value,
                        graph.type(value).with_shape(std::move(shape)));
}

Operand append_permute(Graph& graph, const Node& origin, const Operand& value, const Shape& order) {
  if (std::ranges::is_sorted(order)) return value;
  const Type& given = graph.type(value);
  return graph.append(
      origin, aten_op("permute"), {value, to_operand(order)},
      given.with_shape(collect(order, [&](int64_t axis) { return given.shape[axis]; })));
}

Operand append_cast(Graph& graph, const Node& origin, const Operand& value, at::ScalarType dtype) {
  if (graph.type(value).dtype == dtype) return value;
  return graph.append(origin, aten_op("to.dtype"), {value, number(dtype)},
                      graph.type(value).with_dtype(dtype));
}

}  // namespace dropcast
