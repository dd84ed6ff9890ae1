#include "sites/saved_mode.h"

#include <algorithm>

#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// An argument that only train mode gives, unlike a functional dropout's, which is often written to
/// be always on.
bool shows_training(const Node& node) {
  return node.number_arg("dropout_p") > 0 ||
         (node.number_arg("train") == 1 && node.find_arg("num_layers")) ||
         (node.is("batch_norm") && node.number_arg("training") == 1) ||
         (node.is("_native_batch_norm_legit_functional") && node.number_arg("training") == 1);
}

bool is_training_module(const Node& node) {
  return node.number_arg("train") == 1 && !node.scopes.empty() &&
         node.scopes.back().type.find("Dropout") != std::string::npos;
}

bool is_norm_in_eval_mode(const Node& node) {
  return node.find_arg("running_mean") && node.number_arg("training") != 1 &&
         node.number_arg("use_input_stats") != 1;
}

bool is_idle_dropout(const Model& model, const Node& node) {
  return model.tangled_ops.contains(node.op->name) &&
         (node.number_arg("train") != 1 || node.number_arg("p") == 0);
}

/// Whether Python may have got the node's first argument itself back.
bool may_return_its_input(const Model& model, const Node& node) {
  return is_idle_dropout(model, node) || !written_arguments(node).empty() ||
         node.is_any({"contiguous", "to", "type_as", "flatten", "resolve_conj", "resolve_neg"});
}

}  // namespace

SavedMode find_saved_mode(const Model& model) {
  if (model.is_our_export) return SavedMode::kOurExport;
  if (model.has_training_rates) return SavedMode::kTraining;
  const auto any_node = [&](const auto& test) {
    return std::ranges::any_of(model.graph.nodes, test);
  };
  if (any_node([](const Node& node) { return node.number_arg("train") == 0; }))
    return SavedMode::kEvaluation;
  if (any_node(shows_training)) return SavedMode::kTraining;
  // Norms are frozen in train mode too, so they count only if no module says otherwise.
  const bool shows_eval = model.is_flagged_as_eval || any_node(is_norm_in_eval_mode);
  return shows_eval && !any_node(is_training_module) ? SavedMode::kEvaluation
                                                     : SavedMode::kDropoutTraining;
}

std::vector<bool> find_tangled(const Model& model) {
  const Graph& graph = model.graph;
  std::vector<bool> is_tangled(graph.n_values());
  // Backwards, so that a value's count has the uses of all its other names.
  std::vector<int64_t> n_uses(graph.n_values());
  for (const ValueId output : graph.outputs) ++n_uses[output];
  for (const ValueId output : model.unwanted_outputs) ++n_uses[output];
  for (size_t i = graph.nodes.size(); i-- > 0;) {
    const Node& node = graph.nodes[i];
    if (node.outputs.empty()) continue;
    is_tangled[node.output()] = is_idle_dropout(model, node) && n_uses[node.output()] > 1;
    for (const ValueId value : content_inputs(node)) {
      const bool is_renamed = value == node.args[0].value && may_return_its_input(model, node);
      n_uses[value] += is_renamed ? std::max<int64_t>(n_uses[node.output()], 1) : 1;
    }
  }
  return is_tangled;
}

}  // namespace dropcast
