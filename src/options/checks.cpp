#include "options/checks.h"

#include <boost/algorithm/string/case_conv.hpp>

#include "options/option.h"
#include "random/augment.h"
#include "support/errors.h"
#include "tasks/task.h"

namespace dropcast {
namespace {

void check_task_settings(const Settings& settings) {
  const TaskSettings& task = settings.task;
  const bool has_classes =
      task.name == "classification" || task.name == "segmentation" || task.name == "tagging";
  if (task.multi_label && !has_classes) refuse("--multi-label is not for --task {}", task.name);
  if (!task.class_names.empty() && !task.class_name_list.empty())
    refuse("give either --class-names or --class-name, not both");
  if (task.fits_noise && !settings.calibration.has_labels())
    refuse("--noise-precision fit needs --calibration-input and --calibration-labels");
  if (task.fits_noise && settings.tolerance)
    refuse(
        "--noise-precision fit needs all samples of each row, so it does not go with --tolerance");
  if (task.name == "regression") return;
  if (task.noise_precision || task.fits_noise) refuse("--noise-precision is for --task regression");
  if (!task.target_means.empty()) refuse("--target-scale is for --task regression");
  if (task.output_kind != "auto" && !has_classes)
    refuse("--output-kind is not for --task {}", task.name);
}

void check_data_settings(const Settings& settings) {
  if (settings.data.inputs.empty()) refuse("--input is needed");
  if (settings.calibration.inputs.empty() == settings.calibration.has_labels())
    refuse("--calibration-input and --calibration-labels go together");
  if (settings.augment.saves_inputs && settings.augment.transforms.empty())
    refuse("--save-augmented needs --augment");
  if (settings.task.name != "qa") return;
  if (settings.task.questions.empty() || !settings.data.has_labels())
    refuse("--task qa needs the job.ini that python -m dropcast.qa writes, as --config");
  if (!settings.data.rows.empty() || settings.task.most_uncertain > 0 ||
      !settings.calibration.inputs.empty() || !settings.ood.inputs.empty()) {
    refuse(
        "--task qa takes no --rows, --most-uncertain, --calibration-input or --ood-input: its rows "
        "are windows, not questions");
  }
}

void check_likelihood_settings(Settings& settings) {
  if ((settings.task.name == "likelihood") == settings.data.targets.empty())
    refuse("--task likelihood and --targets go together");
  if (settings.task.name != "likelihood") return;
  if (settings.tolerance || settings.split == "samples" || !settings.calibration.inputs.empty() ||
      !settings.ood.inputs.empty() || !settings.augment.transforms.empty()) {
    refuse(
        "--task likelihood takes no --tolerance, --split samples, --calibration-input, --ood-input "
        "or --augment");
  }
  // A token's entropy needs the mean of all samples over the vocabulary, which is too large to
  // send.
  settings.split = "rows";
}

void check_volume_values(const ReadSettings& reading) {
  const std::string axes = boost::to_upper_copy(reading.orientation);
  const auto has = [&](const char* pair) { return axes.find_first_of(pair) != std::string::npos; };
  if (!axes.empty() && (axes.size() != 3 || !has("LR") || !has("PA") || !has("IS")))
    refuse("--orientation takes one each of L or R, P or A, and I or S, as in RAS");
  if (reading.spacing.size() == 2 || reading.spacing.size() > 3)
    refuse("--spacing takes one size, or three");
  if (!reading.clip.empty() && (reading.clip.size() != 2 || reading.clip[0] >= reading.clip[1]))
    refuse("--clip takes the lowest value and then the highest, as in --clip=-175,250");
}

void check_sampling_settings(Settings& settings) {
  if (settings.precision != "auto" && settings.precision != "fp32" &&
      (settings.no_rewrites || settings.no_audit)) {
    refuse(
        "--precision {} is a rewrite that the audit must check, so it does not go with "
        "--no-rewrites or --no-audit",
        settings.precision);
  }
  if (settings.block_size % kBlockSamples != 0)
    refuse("--block-size must be a multiple of {}", kBlockSamples);
  if (settings.tolerance && settings.split == "samples") {
    refuse(
        "--tolerance needs all of a row's samples on one rank, so it does not go with --split "
        "samples");
  }
  if (settings.split == "auto") settings.split = settings.tolerance ? "rows" : "samples";
  if (settings.sites.no_dropout && settings.augment.transforms.empty()) settings.samples = 1;
}

void check_selection_settings(Settings& settings) {
  const std::string& score = settings.task.rank_by;
  if (score == "epig" && settings.target.inputs.empty())
    refuse("--rank-by epig needs --target-input: rows like those that the model is to predict");
  if ((score == "batch_bald" || score == "power_bald") && settings.task.most_uncertain == 0)
    refuse("--rank-by {} needs --most-uncertain, the number of rows to choose", score);
  if (!compares_samples(settings)) return;
  const std::string what = score == "batch_bald" ? "--rank-by batch_bald" : "EPIG";
  if (settings.task.name != "classification") refuse("{} is for --task classification", what);
  if (settings.tolerance)
    refuse("{} needs all samples of each row, so it does not go with --tolerance", what);
  if (settings.samples == 1 && settings.more_models.empty())
    refuse("{} needs several samples, or an ensemble", what);
  // A sample must be one network for all rows.
  settings.sites.same_masks_for_all_rows = true;
}

}  // namespace

void check_values(Settings settings) {
  for (const Section& section : options_of(settings)) {
    for (const Option& option : section.options) {
      if (option.value.check) option.value.check("--" + option.name);
    }
  }
  if (settings.reading.resize.size() > 2) refuse("--resize takes one size, or height and width");
  if (settings.reading.crop.size() > 2) refuse("--crop takes one size, or height and width");
  if (settings.cases.window.size() > 3) refuse("--window takes up to three sizes");
  check_volume_values(settings.reading);
  if (settings.device == "cpu" && !settings.devices.empty())
    refuse("--devices chooses GPUs, so it does not go with --device cpu");
}

void check_case_settings(const Settings& settings) {
  if (settings.task.name != "segmentation")
    refuse("--window and --cases are for --task segmentation");
  if (settings.data.inputs.size() > 1) refuse("a model that segments cases must take one input");
  for (const auto& [is_given, option] :
       {std::pair{settings.save_samples, "--save-samples"},
        {settings.augment.saves_inputs, "--save-augmented"},
        {settings.tolerance.has_value(), "--tolerance"},
        {!settings.calibration.inputs.empty(), "--calibration-input"},
        {!settings.ood.inputs.empty(), "--ood-input"}}) {
    if (is_given) refuse("{} is for rows of one size, and not for NIfTI cases or windows", option);
  }
  for (const std::string& spec : settings.augment.transforms) {
    if (!Transform(spec).name().ends_with("flip"))
      refuse("--augment {} is not for NIfTI cases or windows, which take only flips", spec);
  }
}

void check_settings(Settings& settings) {
  if (settings.model.empty()) refuse("--model is needed");
  check_values(settings);
  check_data_settings(settings);
  if (settings.out.empty()) refuse("--out is needed");
  if (settings.overwrite && settings.resume)
    refuse("give either --overwrite or --resume, not both");
  check_likelihood_settings(settings);
  check_sampling_settings(settings);
  check_task_settings(settings);
  check_selection_settings(settings);
  settings.cases.are_cases |= !settings.cases.window.empty();
  if (settings.cases.are_cases) check_case_settings(settings);
}

}  // namespace dropcast
