#include "sites/site_placer.h"

#include "support/errors.h"

namespace dropcast {
namespace {

std::string site_name(const Node& node) {
  if (node.scopes.empty()) return node.name;
  const Scope& module = node.scopes.back();
  const bool is_own_module = module.type.find("Drop") != std::string::npos ||
                             module.type.find("Stochastic") != std::string::npos ||
                             node.find_arg("num_layers");
  return is_own_module ? module.path : module.path + "." + node.name;
}

void refuse_if_random(const Node& node) {
  if (node.is_any({"_transformer_encoder_layer_fwd", "_native_multi_head_attention"})) {
    refuse(
        "{} is a fused operation that hides its dropout. Save the model with dropcast.export, "
        "or trace it in train mode",
        node.label());
  }
  if (!node.op->has_tag(at::Tag::nondeterministic_seeded) ||
      node.is("scaled_dot_product_attention"))
    return;
  const bool is_off = node.number_arg("train") == 0 || node.number_arg("training") == 0;
  if (node.find_arg("dropout_p") || node.number_arg("dropout") > 0) {
    refuse("{} is a fused operation that hides its dropout. Save the model with dropcast.export",
           node.label());
  }
  if (!is_off && node.number_arg("dropout") != 0) {
    refuse(
        "{} is a random operation that dropcast can't put under its seed. Remove it from the "
        "model, or build it from torch.rand, torch.randn or torch.bernoulli",
        node.label());
  }
}

}  // namespace

SitePlacer::SitePlacer(const Model& model, SiteChoice choose)
    : links_(model.graph),
      mode_(find_saved_mode(model)),
      is_tangled_(find_tangled(model)),
      choose_(std::move(choose)) {}

bool SitePlacer::trusts_zero_rate(const Node& node) const {
  return mode_ >= SavedMode::kTraining ||
         (mode_ == SavedMode::kDropoutTraining && node.is_written_without_rate);
}

Site SitePlacer::next(const Node& node, SiteKind kind, double rate, bool has_lost_rate,
                      const std::string& suffix, const std::string& true_kind) {
  return choose_({site_name(node) + suffix,
                  kind,
                  rate,
                  {n_sites_++, {}},
                  has_lost_rate,
                  is_tangled_[node.output()],
                  false,
                  node.scopes.empty() ? "" : node.scopes.back().type,
                  true_kind});
}

bool yield_result(Graph& graph, const Node& node, const Operand& value) {
  if (node.op->name.ends_with('_')) {
    return replace(graph, node, aten_op("copy_"), {node.args.at(0), value});
  }
  graph.nodes.push_back(node.derive(aten_op("alias"), {value}, {node.output()}));
  return true;
}

double rate_argument(const Node& node, std::string_view arg_name) {
  const auto rate = node.arg(arg_name).number();
  if (!rate || !(*rate >= 0 && *rate <= 1)) {
    refuse("the rate of {} is not a constant between 0 and 1", node.label());
  }
  return *rate;
}

void refuse_other_draws(const Graph& graph) {
  std::ranges::for_each(graph.nodes, refuse_if_random);
}

Graph place_sites(const Model& model, const SiteChoice& choose) {
  SitePlacer placer(model, choose);
  return rewrite(model.graph, [&](const Node& node, Graph& result) {
    if (placer.is_bypassed(node)) {
      // A result that had memory of its own keeps that, since the model may write to it.
      const bool is_in_place = node.op->name.ends_with('_');
      return replace(result, node, aten_op(is_in_place ? "alias" : "clone"), {node.args[0]});
    }
    for (const auto rule :
         {place_dropout, place_attention, place_recurrent, place_depth, place_draw}) {
      if (rule(placer, node, result)) return true;
    }
    return false;
  });
}

}  // namespace dropcast
