// Where only an LSTM's recurrent weights are drawn, all samples share its products with the input.

#include "kernels/lstm.h"
#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// Takes the gates for the input, and in `params` the first layer's recurrent weights alone,
/// prepared.
void run_from_gates(Stack& args, const Node& node, const Tile& /*tile*/) {
  const auto arg = [&](const char* name) -> const c10::IValue& {
    return args[node.find_arg(name).value()];
  };
  const bool is_batch_first = arg("batch_first").toBool();
  const int64_t n_directions = arg("bidirectional").toBool() ? 2 : 1;
  const auto steps_first = [&](const at::Tensor& x) {
    return is_batch_first ? x.transpose(0, 1) : x;
  };
  const at::Tensor gates =
      args[0].toTensor().stride(2) == 1 ? args[0].toTensor() : args[0].toTensor().contiguous();
  const Tensors params = arg("params").toTensorVector();
  const Tensors first = arg("hx").toTensorVector();
  const at::Tensor states =
      at::empty({gates.size(0), gates.size(1), n_directions * first[0].size(2)});
  const at::Tensor cells = first[1].narrow(0, 0, n_directions).clone(at::MemoryFormat::Contiguous);
  Tensors last;
  for (int64_t i = 0; i < n_directions; ++i) {
    const at::Tensor own = steps_first(states).chunk(n_directions, 2)[i];
    run_recurrence(steps_first(gates).chunk(n_directions, 2)[i], params[i], first[0][i], cells[i],
                   i == 1, own);
    last.push_back(own[i == 1 ? 0 : -1]);
  }
  if (arg("num_layers").toInt() == 1) {
    args = {states, at::stack(last), cells};
    return;
  }
  const auto [output, later_states, later_cells] =
      at::lstm(states, {first[0].slice(0, n_directions), first[1].slice(0, n_directions)},
               at::TensorList(params).slice(n_directions), arg("has_biases").toBool(),
               arg("num_layers").toInt() - 1, 0, false, n_directions == 2, is_batch_first);
  args = {output, at::cat({at::stack(last), later_states}), at::cat({cells, later_cells})};
}

bool share_lstm(const Node& node, const std::vector<bool>& is_sampled, Graph& graph) {
  static const OpPtr op =
      own_op("lstm_from_gates", aten_op("lstm.input")->arg_names, run_from_gates);
  static const OpPtr prepare =
      value_op("prepare_recurrence", {"weight"}, [](const Stack& args, const Node&, const Tile&) {
        return prepare_recurrence(args[0].toTensor());
      });
  const std::vector<Operand>& params = node.arg("params").items;
  const int64_t n_directions = node.number_arg("bidirectional") == 1 ? 2 : 1;
  const int64_t n_each = node.number_arg("has_biases") == 1 ? 4 : 2;
  // More weights would be those of a projection.
  if (std::ssize(params) != n_each * n_directions * node.arg("num_layers").constant.toInt() ||
      is_sampled[node.args[0].value] || !is_sampled[params[1].value])
    return false;
  Tensors weights;
  Tensors biases;
  std::vector<Operand> kept;
  for (int64_t first = 0; first < n_each * n_directions; first += n_each) {
    const auto constant = [&](int64_t i) { return weight_of(graph, params[first + i]); };
    if (!constant(0).defined() ||
        (n_each == 4 && !(constant(2).defined() && constant(3).defined())))
      return false;
    weights.push_back(constant(0));
    biases.push_back(n_each == 4 ? constant(2) + constant(3) : at::zeros({constant(0).size(0)}));
  }
  for (int64_t first = 0; first < n_each * n_directions; first += n_each) {
    const Type prepared =
        Type::of(prepare_recurrence(at::zeros(graph.type(params[first + 1]).shape)));
    kept.push_back(graph.append(node, prepare, {params[first + 1]}, prepared));
  }
  kept.insert(kept.end(), params.begin() + n_each * n_directions, params.end());
  Type type = graph.type(node.args[0]);
  type.shape.back() = n_directions * weights[0].size(0);
  Node rest = node;
  rest.args[0] = graph.append(
      node, aten_op("linear"),
      {node.args[0], add_weight(graph, node.name + ", input weights", at::cat(weights)),
       add_weight(graph, node.name + ", biases", at::cat(biases))},
      type);
  rest.arg("params") = tensor_list(kept);
  return replace(graph, node, op, rest.args);
}

}  // namespace

Graph share_gates(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu() || request.arithmetic != Arithmetic::kFloat) return graph;
  const std::vector<bool> is_sampled = find_sampled(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    return node.is("lstm") && !node.find_arg("batch_sizes") && !node.autocast &&
           graph.type(node).dtype == at::kFloat && graph.type(node).numel() > 0 &&
           share_lstm(node, is_sampled, result);
  });
}

}  // namespace dropcast
