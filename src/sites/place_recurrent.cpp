// Dropout between the layers of an LSTM, a GRU or an RNN.

#include <algorithm>

#include "sites/site_placer.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// The call for one layer alone, reading `input`.
Node one_layer(const Node& whole, int64_t layer, const Operand& input, Graph& graph) {
  const int64_t n_layers = whole.arg("num_layers").constant.toInt();
  const int64_t n_directions = whole.arg("bidirectional").number() == 1 ? 2 : 1;
  Node node = whole;
  node.args[0] = input;
  node.arg("num_layers") = number(1);
  const auto narrow = [&](Operand& state) {
    state = graph.append(whole, aten_op("narrow"),
                         {state, number(0), number(layer * n_directions), number(n_directions)});
  };
  Operand& states = node.arg("hx");
  if (!states.is_list()) narrow(states);
  std::ranges::for_each(states.items, narrow);
  std::vector<Operand>& weights = node.arg("params").items;
  const int64_t n_weights = std::ssize(weights) / n_layers;
  weights = {weights.begin() + layer * n_weights, weights.begin() + (layer + 1) * n_weights};
  for (ValueId& output : node.outputs) output = graph.new_value();
  return node;
}

void append_layers(const Node& whole, const std::vector<Site>& sites, Graph& graph) {
  std::vector<Operand> states(whole.outputs.size(), tensor_list({}));
  Operand sequence = whole.args[0];
  for (int64_t layer = 0; layer <= std::ssize(sites); ++layer) {
    if (layer > 0) sequence = append_site(graph, whole, sites[layer - 1], sequence);
    graph.nodes.push_back(one_layer(whole, layer, sequence, graph));
    const std::vector<ValueId>& outputs = graph.nodes.back().outputs;
    sequence = Operand::of(outputs[0]);
    for (size_t i = 1; i < outputs.size(); ++i) states[i].items.push_back(Operand::of(outputs[i]));
  }
  yield_result(graph, whole, sequence);
  for (size_t i = 1; i < states.size(); ++i) {
    graph.nodes.push_back(whole.derive(aten_op("cat"), {states[i]}, {whole.outputs[i]}));
  }
}

}  // namespace

bool place_recurrent(SitePlacer& placer, const Node& node, Graph& result) {
  if (!node.is_any({"lstm", "gru", "rnn_tanh", "rnn_relu"})) return false;
  std::vector<Site> sites;
  for (int64_t layer = 0; layer + 1 < node.arg("num_layers").constant.toInt(); ++layer) {
    sites.push_back(placer.next(node, SiteKind::kRecurrent, rate_argument(node, "dropout"), false,
                                fmt::format(".{}", layer)));
  }
  Node plain = node;
  plain.arg("train") = number(false);
  plain.arg("dropout") = number(0.0);
  if (std::ranges::none_of(sites, &Site::is_on)) {
    result.nodes.push_back(plain);
  } else if (node.find_arg("batch_sizes")) {
    refuse("{} has dropout on a packed sequence, which is not supported. Give it padded rows",
           node.label());
  } else {
    append_layers(plain, sites, result);
  }
  return true;
}

}  // namespace dropcast
