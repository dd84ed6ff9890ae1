#include "axes/moves.h"

#include "model/edit.h"
#include "model/frame.h"

namespace dropcast {
namespace {

Layout layout_of(const Stack& args) { return {args[1].toInt(), args[2].toInt()}; }

/// Takes a list of tensors, and for each whether it is [rows, ...].
void run_by_row(Stack& stack, const Node& node, const Tile& tile) {
  const Graph& body = node.body->graph();
  const Tensors given = stack[0].toTensorVector();
  const Shape has_rows = stack[1].toIntVector();
  std::vector<Tensors> results(body.outputs.size());
  for (int64_t row = 0; row < tile.batch_size(); ++row) {
    Tensors inputs = given;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (has_rows[i] != 0) inputs[i] = given[i][row].reshape(body.types[body.inputs[i]].shape);
    }
    const Tensors outputs = node.body->run(inputs, {tile.device, 1});
    for (size_t i = 0; i < outputs.size(); ++i) results[i].push_back(outputs[i]);
  }
  stack = collect(results, [](const Tensors& rows) { return c10::IValue(at::stack(rows)); });
}

}  // namespace

Operand append_to_rows(Graph& graph, const Node& origin, const Operand& value) {
  static const OpPtr op = value_op(
      "to_rows", {"self", "axis", "before"}, [](const Stack& args, const Node&, const Tile& tile) {
        return layout_of(args).to_rows(args[0].toTensor(), tile.batch_size());
      });
  const Type& given = graph.type(value);
  Type type{given.dtype, with_rows(1, given.shape), Layout{}, given.lengths};
  for (Layout& length : type.lengths) ++length.axis;
  return graph.append(origin, op, {value, number(given.rows->axis), number(given.rows->before)},
                      type);
}

Operand append_from_rows(Graph& graph, const Node& origin, const Operand& rows, Layout layout) {
  static const OpPtr op = value_op("from_rows", {"self", "axis", "before"},
                                   [](const Stack& args, const Node&, const Tile&) {
                                     return layout_of(args).from_rows(args[0].toTensor());
                                   });
  Type type = graph.type(rows);
  type.shape.erase(type.shape.begin());
  type.rows = layout;
  for (Layout& length : type.lengths) --length.axis;
  return graph.append(origin, op, {rows, number(layout.axis), number(layout.before)}, type);
}

Operand append_placed(Graph& graph, const Node& origin, const Operand& value, const Shape& shape,
                      Layout layout) {
  const Type& given = graph.type(value);
  const Type wanted{given.dtype, shape, layout};
  if (given == wanted || (!given.rows && given.shape[layout.axis] == 1))
    return append_resized(graph, origin, "expand", value, wanted);
  const Operand rows = append_resized(graph, origin, "expand",
                                      given.rows ? append_to_rows(graph, origin, value) : value,
                                      {given.dtype, with_rows(1, shape), Layout{}});
  return append_from_rows(graph, origin, rows, layout);
}

std::vector<Operand> append_by_row(Graph& graph, const Graph& source, const Node& node) {
  static const OpPtr op = own_op("by_row", {"tensors", "has_rows"}, run_by_row);
  std::vector<Operand> tensors;
  Shape has_rows;
  for (const ValueId value : node.inputs()) {
    has_rows.push_back(graph.types[value].rows ? 1 : 0);
    tensors.push_back(has_rows.back() == 1 ? append_to_rows(graph, node, Operand::of(value))
                                           : Operand::of(value));
  }
  const auto new_result = [&](ValueId value) {
    return graph.new_value(
        {source.types[value].dtype, with_rows(1, source.types[value].shape), Layout{}});
  };
  graph.nodes.push_back(node.derive(op, {tensor_list(tensors), to_operand(has_rows)},
                                    collect(node.outputs, new_result)));
  graph.nodes.back().body = std::make_shared<const Program>(graph_of(source, node));
  return collect(graph.nodes.back().outputs, [](ValueId value) { return Operand::of(value); });
}

}  // namespace dropcast
