#include "sites/norms.h"

#include "model/edit.h"
#include "support/errors.h"

namespace dropcast {
namespace {

bool is_batch_norm(const Node& node) {
  return node.op->name.find("batch_norm") != std::string::npos;
}

bool has_stored_statistics(const Node& node) {
  return node.find_arg("running_mean") && !node.arg("running_mean").is_none();
}

/// Whether the node counts a norm's batches or stores its new statistics.
bool updates_norm(const Graph& graph, const Links& links, const Node& node) {
  if (!node.is_any({"add_", "copy_"}) || !graph.weights.contains(node.args[0].value)) return false;
  const Node* source = links.producer(node.args[1]);
  return graph.weights.at(node.args[0].value).name.ends_with("num_batches_tracked") ||
         (source != nullptr && is_batch_norm(*source));
}

}  // namespace

Graph freeze_norms(const Graph& graph) {
  const Links links(graph);
  return rewrite(graph, [&](const Node& node, Graph& result) {
    if (updates_norm(graph, links, node)) {
      return replace(result, node, aten_op("alias"), {node.args[0]});
    }
    if (node.is("batch_norm") && !has_stored_statistics(node)) {
      refuse(
          "{} mixes rows: it is a BatchNorm without stored statistics, so a row's result would "
          "depend on its batch. Train with track_running_stats=True",
          node.label());
    }
    if (!has_stored_statistics(node)) return false;
    if (node.is("instance_norm")) {
      result.nodes.push_back(node);
      result.nodes.back().arg("use_input_stats") = number(false);
      return true;
    }
    if (!is_batch_norm(node)) return false;
    result.nodes.push_back(node.derive(
        aten_op("batch_norm"),
        {node.args[0], node.arg("weight"), node.arg("bias"), node.arg("running_mean"),
         node.arg("running_var"), number(false), number(0.0), node.arg("eps"), number(true)},
        {node.output()}));
    return true;
  });
}

std::vector<std::string> list_frozen_norms(const Graph& graph) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    if (has_stored_statistics(node)) {
      names.push_back(node.scopes.empty() ? node.name : node.scopes.back().path);
    }
  }
  return names;
}

}  // namespace dropcast
