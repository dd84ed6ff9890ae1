// On the CPU, each layer of an LSTM or a GRU becomes one product with all of its inputs, and then
// the recurrence. Where only the recurrent weights are drawn, all samples share that product.
// Otherwise a layer whose weights stay in the cache makes it step by step, and never stores it.

#include "kernels/recurrence.h"
#include "kernels/strips.h"
#include "model/edit.h"
#include "plan/rewrites.h"

namespace dropcast {
namespace {

/// One layer. It gives the states of all steps, and then the last of each of `hx`.
void recur(Stack& args, const Node& /*node*/, const Tile& /*tile*/) {
  const at::Tensor given = args[0].toTensor();
  const at::Tensor inputs = given.stride(2) == 1 ? given : given.contiguous();
  const Tensors first = args[1].toTensorVector();
  const Tensors weights = args[2].toTensorVector();
  const int64_t n_directions = std::ssize(weights);
  const auto by_step = [&](const at::Tensor& x) {
    return args[4].toBool() ? x.transpose(0, 1) : x;
  };
  const auto own = [&](const at::Tensor& x, int64_t direction) {
    return by_step(x).chunk(n_directions, 2)[direction];
  };
  const at::Tensor states =
      at::empty({inputs.size(0), inputs.size(1), n_directions * first[0].size(2)});
  const at::Tensor cells =
      first.size() > 1 ? first[1].clone(at::MemoryFormat::Contiguous) : at::Tensor();
  Tensors last;
  for (int64_t i = 0; i < n_directions; ++i) {
    const auto part = [&](const c10::IValue& both) {
      return both.isNone() ? at::Tensor() : both.toTensor()[i];
    };
    run_recurrence({args[5].isNone() ? own(inputs, i) : by_step(inputs), part(args[5]),
                    part(args[6]), weights[i], first[0][i], cells.defined() ? cells[i] : cells,
                    part(args[3]), i == 1, own(states, i)});
    last.push_back(own(states, i)[i == 1 ? 0 : -1]);
  }
  args = {states, at::stack(last)};
  if (cells.defined()) args.emplace_back(cells);
}

class RecurrentLayers {
 public:
  RecurrentLayers(const Node& node, Graph& graph)
      : node_(node),
        graph_(graph),
        params_(node.arg("params").items),
        n_layers_(node.arg("num_layers").constant.toInt()),
        n_directions_(node.number_arg("bidirectional") == 1 ? 2 : 1),
        n_each_(node.number_arg("has_biases") == 1 ? 4 : 2) {}

  /// More weights would be those of a projection.
  bool fit() const {
    for (int64_t i = 0; i < std::ssize(params_); ++i) {
      if (i % n_each_ == 1 ? graph_.type(params_[i]).rows.has_value()
                           : !weight_of(graph_, params_[i]).defined())
        return false;
    }
    return std::ssize(params_) == n_each_ * n_directions_ * n_layers_;
  }

  void append() {
    std::vector<Operand> lasts(node_.outputs.size(), tensor_list({}));
    Operand sequence = node_.args[0];
    for (int64_t layer = 0; layer < n_layers_; ++layer) {
      const std::vector<ValueId> outputs = append_layer(layer, sequence);
      sequence = Operand::of(outputs[0]);
      for (size_t i = 1; i < outputs.size(); ++i) lasts[i].items.push_back(Operand::of(outputs[i]));
    }
    for (size_t i = 1; i < lasts.size(); ++i)
      graph_.nodes.push_back(node_.derive(aten_op("cat"), {lasts[i]}, {node_.outputs[i]}));
  }

 private:
  Type of_one_layer(Type type) const {
    type.shape[0] = n_directions_;
    return type;
  }

  std::vector<ValueId> append_layer(int64_t layer, const Operand& input) {
    static const OpPtr op = own_op(
        "recur",
        {"inputs", "hx", "params", "state_biases", "batch_first", "input_weights", "input_biases"},
        recur);
    static const OpPtr prepare =
        value_op("prepare_strips", {"weight"}, [](const Stack& args, const Node&, const Tile&) {
          return prepare_strips(args[0].toTensor());
        });
    Tensors weights;
    Tensors biases;
    Tensors state_biases;
    std::vector<Operand> prepared;
    for (int64_t direction = 0; direction < n_directions_; ++direction) {
      const Operand* own = &params_[(layer * n_directions_ + direction) * n_each_];
      const Shape shape = graph_.type(own[1]).shape;
      const auto bias = [&](int64_t i) {
        return n_each_ == 4 ? weight_of(graph_, own[i]).clone() : at::zeros({shape[0]});
      };
      const at::Tensor of_state = bias(3);
      state_biases.push_back(of_state.slice(0, -shape[1]).clone());
      if (node_.is("gru")) of_state.slice(0, -shape[1]).zero_();
      weights.push_back(weight_of(graph_, own[0]));
      biases.push_back(bias(2) + of_state);
      const at::Tensor constant = weight_of(graph_, own[1]);
      const at::Tensor laid_out = prepare_strips(constant.defined() ? constant : at::zeros(shape));
      prepared.push_back(constant.defined()
                             ? weight("recurrent weights", laid_out)
                             : graph_.append(node_, prepare, {own[1]}, Type::of(laid_out)));
    }
    const Operand& hx = node_.arg("hx");
    const auto first = collect(hx.is_list() ? hx.items : std::vector{hx}, [&](const Operand& all) {
      if (n_layers_ == 1) return all;
      return graph_.append(node_, aten_op("narrow"),
                           {all, number(0), number(layer * n_directions_), number(n_directions_)},
                           of_one_layer(graph_.type(all)));
    });
    std::vector<ValueId> outputs{layer + 1 == n_layers_ ? node_.output()
                                                        : graph_.new_value(graph_.type(node_))};
    for (size_t i = 1; i < node_.outputs.size(); ++i)
      outputs.push_back(graph_.new_value(of_one_layer(graph_.types[node_.outputs[i]])));
    Node recurrence = node_.derive(op,
                                   {input,
                                    tensor_list(first),
                                    tensor_list(prepared),
                                    weight("state biases", at::stack(state_biases)),
                                    node_.arg("batch_first"),
                                    {},
                                    {}},
                                   outputs);
    add_input_product(recurrence, weights, biases);
    graph_.nodes.push_back(recurrence);
    return outputs;
  }

  /// With a weight and a bias for each direction.
  void add_input_product(Node& recurrence, const Tensors& weights, const Tensors& biases) {
    constexpr int64_t kMostStepwiseWeights = 1 << 17;
    const bool is_drawn = !weight_of(graph_, recurrence.arg("params").items[0]).defined();
    if (!is_drawn && weights[0].numel() <= kMostStepwiseWeights) {
      recurrence.arg("input_weights") =
          weight("input weights", at::stack(collect(weights, prepare_strips)));
      recurrence.arg("input_biases") = weight("biases", at::stack(biases));
      return;
    }
    Operand& inputs = recurrence.arg("inputs");
    Type type = graph_.type(inputs);
    type.shape.back() = n_directions_ * weights[0].size(0);
    inputs = graph_.append(
        node_, aten_op("linear"),
        {inputs, weight("input weights", at::cat(weights)), weight("biases", at::cat(biases))},
        type);
  }

  Operand weight(const std::string& what, const at::Tensor& values) {
    return add_weight(graph_, node_.name + ", " + what, values);
  }

  const Node& node_;
  Graph& graph_;
  const std::vector<Operand>& params_;
  int64_t n_layers_;
  int64_t n_directions_;
  int64_t n_each_;
};

}  // namespace

Graph share_gates(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu() || request.arithmetic != Arithmetic::kFloat) return graph;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (!node.is_any({"lstm", "gru"}) || node.find_arg("batch_sizes") || node.autocast ||
        graph.type(node).dtype != at::kFloat || graph.type(node).numel() == 0)
      return false;
    RecurrentLayers layers(node, result);
    if (!layers.fit()) return false;
    layers.append();
    return true;
  });
}

}  // namespace dropcast
