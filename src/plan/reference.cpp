#include "plan/reference.h"

#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// Gives each output as [batch, its elements in one row].
void run_file_graph(Stack& stack, const Node& node, const Tile& tile) {
  const at::NoTF32Guard true_float32;
  const Tensors inputs = stack[0].toTensorVector();
  const int64_t n_rows = stack[1].toInt();
  const Shape axes = stack[2].toIntVector();
  const Shape befores = stack[3].toIntVector();
  const int64_t n_distinct = stack[4].toInt();
  Tensors results(axes.size());
  for (int64_t piece = 0; piece * n_distinct < tile.n_rows; ++piece) {
    const Range rows = Range{0, tile.n_rows}.piece(piece, n_distinct);
    Tile one = tile;
    one.n_rows = n_distinct;
    one.n_samples = 1;
    one.row_ids = pad_rows(take_rows(tile.row_ids, rows), n_distinct);
    one.is_reference = true;
    for (int64_t sample = 0; sample < tile.n_samples; ++sample, ++one.first_sample) {
      // The graph may write to its inputs.
      const Tensors outputs = node.body->run(clone(pad_rows(take_rows(inputs, rows), n_rows)), one);
      for (size_t i = 0; i < outputs.size(); ++i) {
        const at::Tensor flat =
            (n_rows == 1 ? outputs[i] : Layout{axes[i], befores[i]}.to_rows(outputs[i], n_rows))
                .reshape({n_rows, outputs[i].numel() / n_rows});
        // A copy of a large output would show in the job's peak memory.
        if (tile.n_rows <= n_distinct && tile.n_samples == 1) {
          results[i] = take_rows(flat, rows).unsqueeze(1);
          continue;
        }
        if (!results[i].defined())
          results[i] = flat.new_empty({tile.n_rows, tile.n_samples, flat.size(1)});
        take_rows(results[i], rows).select(1, sample).copy_(take_rows(flat, {0, rows.size()}));
      }
    }
  }
  stack =
      collect(results, [](const at::Tensor& result) { return c10::IValue(result.flatten(0, 1)); });
}

c10::IValue jitter(const Stack& args, const Node& /*node*/, const Tile& /*tile*/) {
  if (!args[0].isTensor() || !args[0].toTensor().is_floating_point()) return args[0];
  const at::Tensor& value = args[0].toTensor();
  const at::Tensor pattern = at::arange(1, value.numel() + 1, value.options().dtype(at::kFloat))
                                 .mul_(args[2].toInt() + 1)
                                 .sin_();
  return at::empty_like(value).copy_(value *
                                     (1 + pattern.view(value.sizes()) * args[1].toDouble()));
}

/// The file's graph is not canonical, so its layers go by many names.
bool sums_in_its_own_order(const Node& node) {
  const Family family = family_of(node);
  return family == Family::kProduct || family == Family::kNorm || family == Family::kRecurrent ||
         node.op->name.starts_with("conv") || node.op->name.ends_with("mm") ||
         node.find_arg("is_causal");
}

}  // namespace

Program jitter_reference(const Program& reference, double size, int pattern) {
  static const OpPtr op = value_op("jitter", {"self", "size", "pattern"}, jitter);
  Graph outer = reference.graph();
  const Graph body = rewrite(outer.nodes[0].body->graph(), [&](Node node, Graph& result) {
    if (!sums_in_its_own_order(node)) return false;
    if (node.args[0].is_value())
      node.args[0] = result.append(node, op, {node.args[0], number(size), number(pattern)});
    const ValueId output = std::exchange(node.outputs[0], result.new_value());
    result.nodes.push_back(node);
    result.nodes.push_back(
        node.derive(op, {Operand::of(node.output()), number(size), number(pattern)}, {output}));
    return true;
  });
  outer.nodes[0].body = std::make_shared<const Program>(body);
  return Program(std::move(outer));
}

Program make_reference(Graph graph, int64_t n_rows, bool runs_alone,
                       const std::vector<Type>& inputs, const std::vector<Type>& outputs) {
  static const OpPtr op =
      own_op("file_graph", {"inputs", "rows", "axes", "befores", "distinct_rows"}, run_file_graph);
  Graph outer;
  outer.inputs = collect(inputs, [&](const Type& type) { return outer.new_value(type); });
  Node node{op,
            {tensor_list(collect(outer.inputs, [](ValueId value) { return Operand::of(value); })),
             number(n_rows),
             to_operand(collect(outputs, [](const Type& type) { return type.rows->axis; })),
             to_operand(collect(outputs, [](const Type& type) { return type.rows->before; })),
             number(runs_alone ? 1 : n_rows)},
            collect(outputs,
                    [&](const Type& type) {
                      return outer.new_value({type.dtype, {1, type.numel()}, Layout{}});
                    }),
            "model"};
  node.body = std::make_shared<const Program>(std::move(graph));
  outer.nodes.push_back(node);
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Type type{outputs[i].dtype, with_rows(1, outputs[i].row_shape()), Layout{}};
    outer.outputs.push_back(
        append_resized(outer, node, "reshape", Operand::of(node.outputs[i]), type).value);
  }
  return Program(std::move(outer));
}

}  // namespace dropcast
