#include "job/settings.h"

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
  if (settings.data.inputs.empty()) refuse("--input is needed");
  if (settings.out.empty()) refuse("--out is needed");
  if (settings.overwrite && settings.resume)
    refuse("give either --overwrite or --resume, not both");
  if (settings.calibration.inputs.empty() != settings.calibration.labels.empty()) {
    refuse("--calibration-input and --calibration-labels go together");
  }
  check_range("--samples", settings.samples, 1, kMostSamples);
  check_range("--batch-size", settings.batch_size, 0, INT32_MAX);
  check_range("--workers", settings.workers, 0, 1024);
  check_range("--checkpoint-every", settings.checkpoint_every_s, 0, 1e9);
  check_range("--timeout", settings.timeout_s, 1, 1e9);
  check_choice("--split", settings.split, {"samples", "rows"});
  check_choice("--transport", settings.transport, {"auto", "nccl", "mpi"});
  check_device_settings(settings);
  check_task_settings(settings.task);
  check_site_settings(settings.sites);
  if (settings.sites.no_dropout) settings.samples = 1;
}

Json result_settings(const Settings& settings) {
  const SiteSettings& sites = settings.sites;
  const TaskSettings& task = settings.task;
  return {{"task", task.name},
          {"samples", settings.samples},
          {"seed", settings.seed},
          {"save_samples", settings.save_samples},
          {"output", settings.output},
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
               {"timeout", settings.timeout_s}});
  return json;
}

Json all_settings(const Settings& settings) {
  Json json = {{"model", settings.model}};
  json.update(shared_settings(settings));
  json.update({{"device", settings.device},
               {"devices", settings.devices},
               {"threads", settings.threads},
               {"workers", settings.workers},
               {"checkpoint_every", settings.checkpoint_every_s}});
  return json;
}

}  // namespace dropcast
