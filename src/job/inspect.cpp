#include "cases/case.h"
#include "job/job.h"
#include "model/graph_text.h"
#include "options/checks.h"
#include "plan/plan.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// Rows of ones in the shapes that the file gives, or nothing if it gives none.
Tensors made_up_rows(const ModelFile& file) {
  Tensors rows;
  for (const InputSpec& input : file.inputs()) {
    if (!input.row_axes) return {};
    rows.push_back(at::ones(with_rows(2, collect(*input.row_axes, &AxisSpec::example)),
                            input.dtype.value_or(at::kFloat)));
  }
  return rows;
}

Tensors first_rows(const ModelFile& file, Settings settings) {
  settings.cases.are_cases = takes_cases(settings);
  const Inputs inputs(settings.data, settings, ModelInputs::of(file));
  const Tensors first = first_rows_of(inputs, settings, file.inputs()[inputs.places()[0]], 3);
  Tensors rows(file.inputs().size());
  for (size_t i = 0; i < first.size(); ++i) rows[inputs.places()[i]] = first[i];
  return rows;
}

std::string inputs_text(const ModelFile& file) {
  std::string text = fmt::format("format: {}\ninputs:\n", file.format());
  for (const InputSpec& input : file.inputs()) {
    text += fmt::format("  {}  {}  {}{}\n", input.name, input.dtype ? dtype_text(*input.dtype) : "",
                        input.row_axes ? "rows of " + shape_text(input.row_shape()) : "",
                        input.is_optional ? "(optional)" : "");
  }
  return text;
}

std::string sites_text(const std::vector<Site>& sites) {
  size_t width = 0;
  for (const Site& site : sites) width = std::max(width, site.name.size());
  std::string text = fmt::format("sites: {} on, of {}\n",
                                 std::ranges::count_if(sites, &Site::is_on), sites.size());
  for (const Site& site : sites) {
    std::string rate = site.is_dropout() ? fmt::format("{:g}", site.rate) : "-";
    if (site.is_tangled) rate += ", but its uses were lost in eval mode: save with dropcast.export";
    if (site.has_lost_rate) rate = "lost in eval mode: give --attention-dropout";
    text += fmt::format("  {:<{}}  {:<16}  {:<8}  {}\n", site.name, width, site.kind_text(), rate,
                        site.module_type);
  }
  return text;
}

std::string plan_text(const Analysis& model, const Plan& plan, int64_t n_samples) {
  std::string text = "outputs:\n";
  for (const ModelOutput& output : model.outputs) {
    text += fmt::format("  {}  {}  rows of {}\n", output.name, dtype_text(output.dtype),
                        shape_text(output.row_shape));
  }
  text += sites_text(model.sites);
  if (model.mode == SavedMode::kEvaluation)
    text +=
        "  saved in eval mode, so it may have lost others: save with dropcast.export, or give "
        "--sites\n";
  if (!model.kept_in_eval.empty()) text += "kept in eval mode:\n";
  for (const auto& [name, why] : model.kept_in_eval)
    text += fmt::format("  {}  {}\n", name.empty() ? "(the model)" : name, why);
  text += fmt::format("frozen norms: {}\n", model.frozen_norms.size());
  for (const std::string& name : model.frozen_norms) text += fmt::format("  {}\n", name);
  const auto [shared, sampled] = model.dense_flops;
  const double pass = std::max(shared + sampled, 1.0);
  text += fmt::format(
      "shared arithmetic: {:.1f}% of {:.3g} MFLOP a row, so {} samples cost {:.1f} plain passes\n",
      100 * shared / pass, pass / 1e6, n_samples,
      (shared + sampled * static_cast<double>(n_samples)) / pass);
  if (!model.runs_alone.empty())
    return text +
           fmt::format("rows and samples run one at a time, because of {}\n", model.runs_alone);
  if (plan.trimming) text += "padding is trimmed\n";
  return text + fmt::format("samples of a row run {}\n",
                            plan.takes_one_sample ? "one at a time"
                            : plan.draws_weights()
                                ? "in turn, each on weights that are drawn once for all rows"
                                : "together");
}

}  // namespace

std::string inspect_model(const Settings& settings, bool shows_graph) {
  const c10::InferenceMode inference;
  check_values(settings);
  const auto file = open_model(settings.model, at::kCPU);
  const Tensors rows =
      settings.data.inputs.empty() ? made_up_rows(*file) : first_rows(*file, settings);
  if (rows.empty()) {
    return inputs_text(*file) + file->outline() +
           "The file holds no shapes. Give --input to see all of its sites, its outputs, its norms "
           "and its arithmetic.\n";
  }
  const Analysis model = analyse(*file, rows, {settings.sites, settings.output, settings.augment});
  const Plan plan = make_plan(model, {Rewrites::kAll, at::kCPU, settings.samples});
  std::string text = inputs_text(*file) + plan_text(model, plan, settings.samples);
  if (!shows_graph) return text;
  if (plan.draws_weights()) text += "\ndrawn weights:\n" + to_text(plan.drawn.graph());
  return text + "\nshared part:\n" + to_text(plan.shared.graph()) + "\nsampled part:\n" +
         to_text(plan.sampled.graph());
}

}  // namespace dropcast
