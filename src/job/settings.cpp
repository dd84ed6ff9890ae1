#include "job/settings.h"

#include <set>

#include "random/augment.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// The largest count of samples that the generator's counter has room for.
constexpr int64_t kMostSamples = int64_t{1} << 32;

template <typename T>
void check_range(std::string_view option, T value, std::type_identity_t<T> least,
                 std::type_identity_t<T> most) {
  if (value >= least && value <= most) return;
  refuse("{} must be from {} to {}, not {}", option, least, most, value);
}

void check_choice(std::string_view option, const std::string& value,
                  const std::vector<std::string>& choices) {
  if (std::ranges::find(choices, value) != choices.end()) return;
  refuse("{} must be one of {}, not {:?}", option, fmt::join(choices, ", "), value);
}

void check_task_settings(const TaskSettings& task) {
  check_choice("--task", task.name, task_names());
  check_choice("--output-kind", task.output_kind,
               {"auto", "logits", "probabilities", "log-probabilities", "mean-variance",
                "mean-log-variance", "mean-std"});
  check_range("--top-k", task.top_k, 1, INT32_MAX);
  check_range("--most-uncertain", task.most_uncertain, 0, INT32_MAX);
  check_range("--coverage", task.coverage, 0.001, 0.99999);
  check_range("--noise-precision", task.noise_precision.value_or(1), 1e-30, 1e30);
  const bool has_classes = task.name == "classification" || task.name == "segmentation";
  if (task.multi_label && !has_classes) refuse("--multi-label is not for --task {}", task.name);
  if (task.noise_precision && task.name != "regression") {
    refuse("--noise-precision is for --task regression");
  }
  if (task.output_kind != "auto" && !has_classes && task.name != "regression") {
    refuse("--output-kind is not for --task {}", task.name);
  }
}

void check_data_settings(const Settings& settings) {
  if (settings.data.inputs.empty()) refuse("--input is needed");
  if (settings.calibration.inputs.empty() == settings.calibration.has_labels())
    refuse("--calibration-input and --calibration-labels go together");
  const ReadSettings& reading = settings.reading;
  check_choice("--header", reading.header, {"auto", "yes", "no"});
  check_choice("--decimal", reading.decimal, {"auto", "point", "comma"});
  check_choice("--interpolation", reading.interpolation, {"bilinear", "bicubic"});
  check_range("--input-scale", reading.input_scale.value_or(1), 1e-30, 1e30);
  for (const auto& [option, sizes] :
       {std::pair("--resize", reading.resize), std::pair("--crop", reading.crop)}) {
    if (sizes.size() > 2) refuse("{} takes one size, or height and width", option);
    for (const int64_t size : sizes) check_range(option, size, 1, 16384);
  }
  const AugmentSettings& augment = settings.augment;
  for (const std::string& spec : augment.transforms) static_cast<void>(Transform(spec));
  for (const double deviation : augment.deviations)
    check_range("a deviation of --normalize", deviation, 1e-30, 1e30);
  if (augment.means.size() != augment.deviations.size())
    refuse("--normalize needs as many deviations as means");
  if (augment.saves_inputs && augment.transforms.empty())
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

void check_sampling_settings(Settings& settings) {
  check_range("--samples", settings.samples, 1, kMostSamples);
  check_choice("--sampler", settings.sampler, {"independent", "stratified"});
  check_choice("--precision", settings.precision, {"auto", "fp32", "tf32", "bf16", "fp16"});
  if (settings.precision != "auto" && settings.precision != "fp32" &&
      (settings.no_rewrites || settings.no_audit)) {
    refuse(
        "--precision {} is a rewrite that the audit must check, so it does not go with "
        "--no-rewrites or --no-audit",
        settings.precision);
  }
  check_choice("--split", settings.split, {"auto", "samples", "rows"});
  check_range("--block-size", settings.block_size, kBlockSamples, 1024);
  if (settings.block_size % kBlockSamples != 0)
    refuse("--block-size must be a multiple of {}", kBlockSamples);
  check_range("--tolerance", settings.tolerance.value_or(1), 1e-30, 1e30);
  if (settings.tolerance && settings.split == "samples")
    refuse(
        "--tolerance needs all of a row's samples on one rank, so it does not go with --split "
        "samples");
  if (settings.split == "auto") settings.split = settings.tolerance ? "rows" : "samples";
  if (settings.sites.no_dropout && settings.augment.transforms.empty()) settings.samples = 1;
}

Json rates_json(const std::vector<NamedRate>& rates) {
  return collect(rates, [](const NamedRate& named) {
    return fmt::format("{}={}", named.pattern, named.rate);
  });
}

Json paths_json(const std::vector<NamedPath>& paths) {
  return collect(paths, [](const NamedPath& named) {
    return (named.name.empty() ? "" : named.name + "=") + named.path.string();
  });
}

Json optional_json(std::optional<double> number) { return number ? Json(*number) : Json(); }

}  // namespace

void check_site_settings(const SiteSettings& settings) {
  for (const NamedRate& named : settings.rates) check_range("--rate", named.rate, 0, 1);
  for (const NamedRate& named : settings.added) check_range("--add-dropout", named.rate, 0, 1);
  check_range("--attention-dropout", settings.attention_rate.value_or(0), 0, 1);
}

void check_device_settings(const Settings& settings) {
  check_choice("--device", settings.device, {"auto", "cpu", "cuda"});
  check_range("--threads", settings.threads, 0, 4096);
  for (const int device : settings.devices) check_range("--devices", device, 0, 127);
  if (settings.device == "cpu" && !settings.devices.empty()) {
    refuse("--devices chooses GPUs, so it does not go with --device cpu");
  }
}

void check_settings(Settings& settings) {
  if (settings.model.empty()) refuse("--model is needed");
  check_data_settings(settings);
  if (settings.out.empty()) refuse("--out is needed");
  if (settings.overwrite && settings.resume)
    refuse("give either --overwrite or --resume, not both");
  check_sampling_settings(settings);
  check_range("--batch-size", settings.batch_size, 0, INT32_MAX);
  check_range("--workers", settings.workers.value_or(0), 0, 1024);
  check_range("--checkpoint-every", settings.checkpoint_every_s, 0, 1e9);
  check_range("--timeout", settings.timeout_s, 1, 1e9);

  check_choice("--transport", settings.transport, {"auto", "nccl", "mpi"});
  check_device_settings(settings);
  check_task_settings(settings.task);
  check_site_settings(settings.sites);
}

Json result_settings(const Settings& settings) {
  const SiteSettings& sites = settings.sites;
  const TaskSettings& task = settings.task;
  return {{"task", task.name},
          {"samples", settings.samples},
          {"seed", settings.seed},
          {"save_samples", settings.save_samples},
          {"keep", std::set(settings.keep.begin(), settings.keep.end())},
          {"sampler", settings.sampler},
          {"block_size", settings.block_size},
          {"tolerance", optional_json(settings.tolerance)},
          {"precision", settings.precision},
          {"output", settings.output},
          {"input_scale", optional_json(settings.reading.input_scale)},
          {"decimal", settings.reading.decimal},
          {"id_column", settings.reading.id_column},
          {"resize", settings.reading.resize},
          {"crop", settings.reading.crop},
          {"interpolation", settings.reading.interpolation},
          {"normalize", {settings.augment.means, settings.augment.deviations}},
          {"augment", settings.augment.transforms},
          {"save_augmented", settings.augment.saves_inputs},
          {"no_dropout", sites.no_dropout},
          {"sites", sites.only},
          {"skip_sites", sites.skip},
          {"last_site", sites.only_last},
          {"rate", rates_json(sites.rates)},
          {"attention_dropout", optional_json(sites.attention_rate)},
          {"add_dropout", rates_json(sites.added)},
          {"same_masks", sites.same_masks_for_all_rows},
          {"output_kind", task.output_kind},
          {"multi_label", task.multi_label},
          {"ignore_index", task.ignore_index},
          {"top_k", task.top_k},
          {"noise_precision", optional_json(task.noise_precision)},
          {"coverage", task.coverage},
          {"most_uncertain", task.most_uncertain},
          {"rank_by", task.rank_by}};
}

Json shared_settings(const Settings& settings) {
  Json json = result_settings(settings);
  json.update({{"input", paths_json(settings.data.inputs)},
               {"labels", settings.data.labels},
               {"rows", settings.data.rows},
               {"calibration_input", paths_json(settings.calibration.inputs)},
               {"calibration_labels", settings.calibration.labels},
               {"ood_input", paths_json(settings.ood.inputs)},
               {"out", settings.out},
               {"overwrite", settings.overwrite},
               {"resume", settings.resume},
               {"split", settings.split},
               {"transport", settings.transport},
               {"batch_size", settings.batch_size},
               {"timeout", settings.timeout_s},
               {"no_rewrites", settings.no_rewrites},
               {"no_audit", settings.no_audit}});
  return json;
}

Json all_settings(const Settings& settings) {
  Json json = {{"model", settings.model}};
  json.update(shared_settings(settings));
  json.update({{"device", settings.device},
               {"devices", settings.devices},
               {"threads", settings.threads},
               {"workers", settings.workers ? Json(*settings.workers) : Json()},
               {"checkpoint_every", settings.checkpoint_every_s}});
  return json;
}

}  // namespace dropcast
