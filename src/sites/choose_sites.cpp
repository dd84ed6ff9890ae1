#include "sites/choose_sites.h"

#include <fnmatch.h>

#include <algorithm>

#include "model/traits.h"
#include "sites/site_placer.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Added sites are numbered from here, so that they change no other site's masks.
constexpr uint32_t kFirstAddedSite = 1U << 31;

bool matches(const std::string& pattern, const std::string& name) {
  return ::fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

/// The sites that the pattern names, or that are inside a module that it names. Only `--sites` may
/// name a draw that is no dropout, since that is on in any case.
std::vector<Site*> select(std::vector<Site>& sites, const std::string& pattern,
                          std::string_view option) {
  std::vector<Site*> selected;
  std::vector<std::string> names;
  for (Site& site : sites) {
    if (!site.is_dropout() && option != "--sites") continue;
    names.push_back(site.name);
    if (matches(pattern, site.name) || matches(pattern + ".*", site.name))
      selected.push_back(&site);
  }
  if (selected.empty()) {
    refuse("{} {} matches no dropout site. The model has: {}", option, pattern, some_names(names));
  }
  return selected;
}

void set_rate(Site& site, double rate) {
  site.rate = rate;
  site.has_lost_rate = false;
}

void set_rates(std::vector<Site>& sites, const SiteSettings& settings) {
  for (Site& site : sites) {
    if (settings.attention_rate && site.kind == SiteKind::kAttention) {
      set_rate(site, *settings.attention_rate);
    }
    site.stream.is_same_for_all_rows = settings.same_masks_for_all_rows;
  }
  if (settings.attention_rate > 0 &&
      std::ranges::count(sites, SiteKind::kAttention, &Site::kind) == 0) {
    refuse("--attention-dropout is given, but the model has no attention");
  }
  for (const auto& [pattern, rate] : settings.rates) {
    for (Site* site : select(sites, pattern, "--rate")) set_rate(*site, rate);
  }
}

void turn_off_unwanted(std::vector<Site>& sites, const SiteSettings& settings) {
  std::set<const Site*> wanted;
  for (const std::string& pattern : settings.only) {
    for (const Site* site : select(sites, pattern, "--sites")) wanted.insert(site);
  }
  for (const std::string& pattern : settings.skip) {
    for (Site* site : select(sites, pattern, "--skip-sites")) set_rate(*site, 0);
  }
  bool is_rest_off = settings.no_dropout;
  for (size_t i = sites.size(); i-- > 0;) {
    Site& site = sites[i];
    if (!site.is_dropout() && !site.is_augmentation && settings.no_dropout) {
      refuse("--no-dropout can't turn off {}, a {} draw that is not part of any dropout", site.name,
             site.kind_text());
    }
    if (is_rest_off || (!wanted.empty() && !wanted.contains(&site))) set_rate(site, 0);
    is_rest_off |= settings.only_last && site.rate > 0;
  }
}

/// The outermost module among `node`'s scopes that `pattern` names, or null.
const Scope* find_module(const Node& node, const std::string& pattern) {
  const auto found = std::ranges::find_if(
      node.scopes, [&](const Scope& scope) { return matches(pattern, scope.path); });
  return found == node.scopes.end() ? nullptr : &*found;
}

[[noreturn]] void refuse_module(const Graph& graph, const std::string& pattern) {
  std::vector<std::string> names;
  for (const Node& node : graph.nodes) {
    for (const Scope& scope : node.scopes) {
      if (std::ranges::find(names, scope.path) == names.end()) names.push_back(scope.path);
    }
  }
  refuse("--add-dropout {} matches no module that computes on the input. The model has: {}",
         pattern, some_names(names));
}

/// Marks the values that depend on the input's content, and not only on its sizes.
std::vector<bool> find_data(const Graph& graph) {
  std::vector<bool> is_data(graph.n_values());
  for (const ValueId input : graph.inputs) is_data[input] = true;
  for (const Node& node : graph.nodes) {
    if (std::ranges::any_of(content_inputs(node), [&](ValueId value) { return is_data[value]; })) {
      for (const ValueId output : node.outputs) is_data[output] = true;
    }
  }
  return is_data;
}

/// The data that the node computes with, or no value. What it casts may be integers, and so may
/// the later operands of any op but arithmetic.
Operand first_data_of(const Node& node, const std::vector<bool>& is_data) {
  if (node.is_any({"to", "_to_copy"}) || (!node.op->handle && !node.site)) return {};
  const bool is_arithmetic = node.is_any(
      {"add", "sub", "mul", "div", "cat", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"});
  for (const ValueId value : content_inputs(node)) {
    if (is_data[value]) return Operand::of(value);
    if (!is_arithmetic) break;
  }
  return {};
}

/// Puts a site on the first data that each call of the matching modules computes with. Where an
/// earlier pattern has put one there, that gets the new rate.
Graph add_sites(const Graph& graph, const NamedRate& added) {
  const std::vector<bool> is_data = find_data(graph);
  std::map<ValueId, Operand> dropped;
  Scope module;
  bool has_matched = false;
  Graph result = rewrite(graph, [&](const Node& node, Graph& edited) {
    const Scope* scope = find_module(node, added.pattern);
    if (scope == nullptr || *scope != module) dropped.clear();
    module = scope == nullptr ? Scope() : *scope;
    if (scope == nullptr || node.is("sym_size")) return false;
    if (dropped.empty()) {
      const Operand value = first_data_of(node, is_data);
      if (!value.is_value()) return false;
      has_matched = true;
      if (node.site) {
        edited.nodes.push_back(node);
        edited.nodes.back().site->rate = added.rate;
        dropped[value.value] = Operand::of(node.output());
        return true;
      }
      dropped[value.value] = edited.append(node, site_op(), {value});
      edited.nodes.back().site = {module.path + ".added",
                                  SiteKind::kElement,
                                  added.rate,
                                  {kFirstAddedSite + node.output(), {}}};
      edited.nodes.back().site->module_type = module.type;
    }
    edited.nodes.push_back(node);
    substitute(edited.nodes.back(), dropped);
    return true;
  });
  if (!has_matched) refuse_module(graph, added.pattern);
  return result;
}

/// Every site that could matter, with the file's rate.
std::vector<Site> find_sites(const Model& model) {
  SiteTable found;
  const Graph all_on = place_sites(model, [&](Site site) {
    found[site.stream.site] = site;
    site.rate = 1;
    return site;
  });
  std::vector<Site> sites = list_sites(prune(all_on));
  for (Site& site : sites) {
    if (found.contains(site.stream.site)) site = found[site.stream.site];
  }
  return sites;
}

void check_rates_and_uses(const std::vector<Site>& sites) {
  const auto lost = std::ranges::find_if(sites, &Site::has_lost_rate);
  if (lost != sites.end()) {
    refuse(
        "the model's attention has no dropout rate (first at {}), as when it is saved with its "
        "attention in eval mode, or with only its Dropout modules in train mode. Save it with "
        "dropcast.export, or give the rate with --attention-dropout P, which may be 0",
        lost->name);
  }
  for (const Site& site : sites) {
    if (!site.is_tangled || !site.is_on()) continue;
    refuse(
        "the model was saved with the dropout {} off, and then PyTorch records later uses of its "
        "input as uses of its output. It has several, and the file does not show which is which. "
        "Save the model with dropcast.export, or in train mode",
        site.name);
  }
}

}  // namespace

SitedGraph choose_sites(Model model, const SiteSettings& settings) {
  for (const NamedRate& added : settings.added) model.graph = add_sites(model.graph, added);
  std::vector<Site> sites = find_sites(model);
  set_rates(sites, settings);
  turn_off_unwanted(sites, settings);
  SiteTable on;
  for (const Site& site : sites) {
    if (site.is_on()) on[site.stream.site] = site;
  }
  const Graph placed = place_sites(model, [&](Site site) {
    site.rate = on.contains(site.stream.site) ? on[site.stream.site].rate : 0;
    return site;
  });
  SitedGraph sited{prune(bind_sites(placed, on)), sites};
  refuse_other_draws(sited.graph);
  return sited;
}

void check_sites(const std::vector<Site>& sites, SavedMode mode, const SiteSettings& settings) {
  if (settings.no_dropout) return;
  if (std::ranges::none_of(sites,
                           [](const Site& site) { return site.is_on() || site.has_lost_rate; })) {
    refuse(
        "no dropout with a rate above 0 reaches the model's output, so every sample would be "
        "the same and the model would look certain. {} --add-dropout MODULE=P, or --no-dropout for "
        "one plain pass",
        mode == SavedMode::kOurExport
            ? "Use"
            : "If it has dropout, save it with dropcast.export: decomposing, freezing and tracing "
              "can delete it. Otherwise use");
  }
  if (mode == SavedMode::kEvaluation && settings.only.empty()) {
    refuse(
        "the model was saved in eval mode, wholly or in part, and such a file loses some draws "
        "without a sign: stochastic depth, and all that runs only while training. Save it with "
        "dropcast.export. Or, if the sites that it does hold are the ones that you want, give "
        "--sites '*'{}. It holds: {}",
        std::ranges::any_of(sites, &Site::has_lost_rate) ? " and --attention-dropout P" : "",
        some_names(collect(sites, &Site::name)));
  }
  check_rates_and_uses(sites);
}

}  // namespace dropcast
