#include "verify.h"

#include "model/frame.h"
#include "model/graph_text.h"
#include "support/errors.h"

namespace dropcast {
namespace {

void verify_order(const Graph& graph) {
  std::vector<bool> is_defined(graph.n_values());
  const auto define = [&](ValueId value) {
    if (is_defined.at(value)) fail("%{} is defined twice", value);
    is_defined[value] = true;
  };
  const auto use = [&](ValueId value) {
    if (!is_defined.at(value)) fail("%{} is used before it is defined", value);
  };
  std::ranges::for_each(graph.inputs, define);
  for (const auto& entry : graph.weights) define(entry.first);
  for (const Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs(), use);
    std::ranges::for_each(node.outputs, define);
    if (node.site && !node.site->is_on()) fail("the site {} is off", node.site->name);
  }
  std::ranges::for_each(graph.outputs, use);
}

Shape shape_in(const Tile& tile, const Graph& graph, ValueId value) {
  const Type& type = graph.types[value];
  Shape shape = type.shape_for(tile.n_rows);
  for (const Layout& length : type.lengths)
    shape[length.axis] = shape[length.axis] / graph.full_length * tile.length;
  return shape;
}

void verify_types(const Graph& graph, Tile tile, int fill) {
  const Tensors inputs = collect(graph.inputs, [&](ValueId input) {
    return at::full(shape_in(tile, graph, input), fill, graph.types[input].dtype);
  });
  tile.row_ids = at::arange(tile.n_rows);
  Frame frame(graph, inputs, tile);
  for (const Node& node : graph.nodes) {
    frame.step(node);
    for (const ValueId value : node.outputs) {
      if (!graph.types[value].is_tensor()) continue;
      const Type actual = Type::of(frame[value].toTensor());
      if (actual == graph.types[value].with_shape(shape_in(tile, graph, value))) continue;
      fail("%{} is {} for {} rows", value, to_text(actual, 0), tile.n_rows);
    }
  }
}

}  // namespace

void verify(std::string_view pass, const Graph& graph) {
  try {
    verify_order(graph);
    for (const int64_t n_rows : {1, 3}) {
      Tile tile{at::kCPU, n_rows};
      tile.length = n_rows == 1 ? graph.full_length : graph.full_length - 1;
      try {
        verify_types(graph, tile, 1);
      } catch (const InputError&) {
        verify_types(graph, tile, 0);  // As an index, 1 may be too large.
      }
    }
  } catch (const std::exception& error) {
    fail("after {}, {}, in:\n{}", pass, message_of(error), to_text(graph));
  }
}

}  // namespace dropcast
