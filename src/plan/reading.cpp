#include "plan/reading.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>

#include "axes/probe.h"
#include "canonical/canonical.h"
#include "canonical/mutation.h"
#include "model/edit.h"
#include "model/frame.h"
#include "plan/observer.h"
#include "sites/hand_masks.h"
#include "sites/norms.h"
#include "sites/preprocess.h"
#include "support/errors.h"

namespace dropcast {
namespace {

size_t find_output(const Model& model, const std::string& name) {
  const std::vector<std::string>& names = model.output_names;
  if (const auto found = std::ranges::find(names, name); found != names.end())
    return found - names.begin();
  for (size_t position = 0; position < names.size(); ++position) {
    if (name == std::to_string(position)) return position;
  }
  refuse("the model has no output {}. It has: {}", name, fmt::join(names, ", "));
}

Model keep_outputs(const Model& model, const std::string& list) {
  if (list.empty()) return model;
  std::vector<std::string> names{list};
  if (std::ranges::count(model.output_names, list) == 0)
    boost::split(names, list, boost::is_any_of(","));
  Model kept = model;
  kept.graph.outputs.clear();
  kept.output_names.clear();
  for (const std::string& name : names) {
    const size_t position = find_output(model, boost::trim_copy(name));
    if (std::ranges::count(kept.output_names, model.output_names[position]) > 0)
      refuse("--output names {} twice", name);
    kept.graph.outputs.push_back(model.graph.outputs[position]);
    kept.output_names.push_back(model.output_names[position]);
  }
  for (size_t i = 0; i < model.output_names.size(); ++i) {
    if (std::ranges::count(kept.output_names, model.output_names[i]) == 0)
      kept.unwanted_outputs.push_back(model.graph.outputs[i]);
  }
  return kept;
}

Tensors batch_of(const Tensors& examples, int64_t n_rows) {
  return take_rows(pad_rows(examples, n_rows), {0, n_rows});
}

Tensors without_absent(Tensors rows) {
  std::erase_if(rows, [](const at::Tensor& tensor) { return !tensor.defined(); });
  return rows;
}

}  // namespace

Reading read_model(const ModelFile& file, const Tensors& examples, int64_t n_rows,
                   const ModelRequest& request) {
  const Tensors rows = without_absent(batch_of(examples, n_rows));
  Model model = preprocess(keep_outputs(file.model(batch_of(examples, n_rows)), request.output),
                           rows[0], request.augment, request.undoes_geometry);
  model.graph = normalise(model.graph);
  SitedGraph sited = choose_sites(model, request.sites);
  Graph plain = prune(freeze_norms(sited.graph));
  const Head head = request.cuts_head ? Head::cut(plain) : Head();
  const SpecialGraph special = specialise(plain, rows);
  Graph canonical = canonicalise(remove_mutation(special), rows[0].device());
  for (Node& node : canonical.nodes) {
    if (!node.site || node.site->kind != SiteKind::kByHand) continue;
    node.site->true_kind = describe_hand_mask(canonical, node, n_rows);
    const auto has_number = [&](const Site& site) {
      return site.stream.site == node.site->stream.site;
    };
    std::ranges::find_if(sited.sites, has_number)->true_kind = node.site->true_kind;
  }
  if (special.reads_data.empty()) canonical = observed("canonicalise", std::move(canonical));
  return {rows,  model.output_names,   find_saved_mode(model), sited.sites,
          plain, std::move(canonical), special.reads_data,     model.kept_in_eval,
          head};
}

void check_against_evaluation(const ModelFile& file, const Tensors& examples, int64_t n_rows) {
  const Tensors rows = without_absent(batch_of(examples, n_rows));
  const Model model = file.model(batch_of(examples, n_rows));
  if (!model.record_evaluation) return;
  SiteSettings all_off;
  all_off.no_dropout = true;
  Graph graph;
  try {
    graph = freeze_norms(choose_sites(model, all_off).graph);
  } catch (const InputError&) {
    return;  // A draw without an evaluation behaviour.
  }
  const Tile tile{rows[0].device(), n_rows};
  const auto is_close = [](const at::Tensor& a, const at::Tensor& b) {
    return agree(a, b, kWholeModel);
  };
  if (!std::ranges::equal(Program(graph).run(clone(rows), tile),
                          Program(model.record_evaluation()).run(clone(rows), tile), is_close)) {
    refuse(
        "a module with dropout also changes something else in training mode. Save the model "
        "with dropcast.export, from a version whose training flag controls dropout alone");
  }
}

}  // namespace dropcast
