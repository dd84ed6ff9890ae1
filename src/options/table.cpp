// Every option of a job. The command line, the checks of values, the resume check, the ranks'
// agreement and the summary all come from here.

#include <set>

#include "options/values.h"
#include "random/augment.h"
#include "tasks/task.h"

namespace dropcast {
namespace values {
namespace {

Value models(Settings& s) {
  const auto set = [&s](const std::string&, const Texts& given) {
    s.model = given[0];
    s.more_models.assign(given.begin() + 1, given.end());
  };
  const auto get = [&s] { return s.more_models.empty() ? Json(s.model) : Json(models_of(s)); };
  return {"FILE", set, get, {}, true};
}

Value output_names(std::string& target) {
  Value value = text(target, "NAME");
  value.set = [&target](const std::string&, const Texts& given) {
    target = boost::join(given, ",");
  };
  value.repeats = true;
  return value;
}

Value result_names(Texts& target) {
  const auto set = [&target](const std::string&, const Texts& lists) {
    boost::split(target, boost::join(lists, ","), boost::is_any_of(","));
    for (std::string& name : target)
      name = boost::erase_last_copy(boost::erase_last_copy(boost::trim_copy(name), ".npy"), ".csv");
  };
  return {
      "NAMES", set, [&target] { return Json(std::set(target.begin(), target.end())); }, {}, true};
}

Value transforms(Texts& target) {
  Value value = texts(target, "SPEC");
  value.check = [&target](const std::string&) {
    for (const std::string& spec : target) static_cast<void>(Transform(spec));
  };
  return value;
}

Value normalisation(AugmentSettings& s, std::string& own) {
  Value value = scaling(s.means, s.deviations);
  value.set = [&own, set = value.set](const std::string& option, const Texts& given) {
    if (given[0].starts_with("case")) {
      own = given[0];
    } else {
      set(option, given[0] == "imagenet" ? Texts{"0.485,0.456,0.406:0.229,0.224,0.225"} : given);
    }
  };
  value.get = [&own, get = value.get] { return own.empty() ? get() : Json(own); };
  value.check = [&own, check = value.check](const std::string& option) {
    if (!own.empty()) choice(own, "", {"case", "case-nonzero", "case-joint"}).check(option);
    check(option);
  };
  return value;
}

Value noise(TaskSettings& s) {
  Value value = number(s.noise_precision, "TAU|fit", kPositive);
  value.set = [&s, set = value.set](const std::string& option, const Texts& given) {
    s.fits_noise = given[0] == "fit";
    if (!s.fits_noise) set(option, given);
  };
  value.get = [&s, get = value.get] { return s.fits_noise ? Json("fit") : get(); };
  return value;
}

using enum Option::Scope;

// An option whose content the resume check hashes, as an input's, is not marked kResults.
// clang-format off
Section model_options(Settings& s) {
  return {"Model and input", {
      {"model", kOwn, models(s), "A torch.export or TorchScript file. Repeat it for an ensemble"},
      {"input", kRanks, inputs(s.data.inputs), "An array, a table or a folder of images. PATH:KEY picks an array or columns. Repeat it, with names, for a model with several inputs"},
      {"output", kResults, output_names(s.output), "Which of the model's outputs to use, such as a mean and then a variance. Repeats"},
      // The generator's counter has room for no more.
      {"samples", kResults, number(s.samples, "M", {1, int64_t{1} << 32}), "Stochastic passes for each row, by each member"},
  }, {"inspect"}};
}

Section result_options(Settings& s) {
  return {"Results", {
      {"out", kRanks, path(s.out, "DIR"), "The folder for the results"},
      {"overwrite", kRanks, flag(s.overwrite), "Replace the results in it, once the new ones are whole"},
      {"resume", kRanks, flag(s.resume), "Continue the run in it, or start if there is none"},
      {"rows", kRanks, path(s.data.rows), "Only these row indices, as .npy or text"},
      {"seed", kResults, number(s.seed, "S"), "The same seed gives the same masks, on any ranks"},
      {"keep", kResults, result_names(s.keep), "Write only these arrays, as in entropy,mutual_information; predictions is the table"},
      {"save-samples", kResults, flag(s.save_samples), "Also write every sample"},
      {"checkpoint-every", kOwn, number(s.checkpoint_every_s, "SECONDS", {0, 1e9}), "SIGUSR1 also checkpoints, and stops the job"},
      {"title", kOwn, text(s.title, "TEXT"), "Of the report (the model's file name)"},
      {"quiet", kOwn, flag(s.quiet), "Print errors only"},
  }};
}

Section task_options(Settings& s) {
  TaskSettings& task = s.task;
  return {"Task and metrics", {
      {"task", kResults, choice(task.name, "TASK", task_names()), boost::join(task_names(), ", ")},
      {"labels", kRanks, path(s.data.labels, "PATH"), "The true values, for metrics"},
      {"output-kind", kResults, choice(task.output_kind, "KIND", {"auto", "logits", "probabilities", "log-probabilities", "mean-variance", "mean-log-variance", "mean-std"}),
       "logits, probabilities or log-probabilities; for regression mean-variance, mean-log-variance or mean-std"},
      {"multi-label", kResults, flag(task.multi_label), "Each output is a yes or no of its own"},
      {"ignore-index", kResults, number(task.ignore_index, "LABEL"), "A label that the metrics leave out"},
      {"top-k", kResults, number(task.top_k, "K", {1, INT32_MAX}), "For top-k accuracy"},
      {"target-scale", kResults, scaling(task.target_means, task.target_deviations), "Regression: the model was trained on (target - mean) / deviation. Labels and results are in real units"},
      {"noise-precision", kResults, noise(task), "Regression: one over the variance of the noise, on the model's scale; or fit it on the calibration set"},
      {"coverage", kResults, number(task.coverage, "LEVEL", {0.001, 0.99999}), "Of intervals and conformal sets"},
      {"calibration-input", kRanks, inputs(s.calibration.inputs), "A separate set, to fit a temperature and conformal sets on"},
      {"calibration-labels", kRanks, path(s.calibration.labels, "PATH"), "Its labels"},
      {"ood-input", kRanks, inputs(s.ood.inputs), "An out-of-distribution set, for AUROC, AUPR and FPR95"},
      {"class-names", kOwn, path(task.class_names), "One name on each line"},
      {"class-name", kOwn, texts(task.class_name_list, "NAME"), "In place of that file. Repeats"},
      {"padding", kResults, text(task.padding, "INPUT=VALUE"), "What marks the tokens that count nowhere, as in attention_mask=0; or none (the model shows it)"},
      {"targets", kRanks, path(s.data.targets, "PATH"), "For likelihood: the token that each place's output is to predict, or a negative number"},
      {"texts", kOwn, path(s.data.texts), "For the tables and the report: the texts.jsonl of python -m dropcast.text"},
      {"questions", kOwn, path(task.questions), "For qa: the questions.json of python -m dropcast.qa"},
  }};
}

Section selection_options(Settings& s) {
  return {"Choosing rows to label", {
      {"most-uncertain", kResults, count(s.task.most_uncertain, INT32_MAX), "List this many rows in most_uncertain.csv"},
      {"rank-by", kResults, text(s.task.rank_by, "SCORE"), "What to choose them by: a score such as mutual_information, or batch_bald, power_bald or epig"},
      {"joint-draws", kResults, number(s.task.joint_draws, "N", {1, 1'000'000}), "batch_bald sums over all joint outcomes up to this many, and then draws as many"},
      {"target-input", kRanks, inputs(s.target.inputs), "For epig: rows like those that the model is to predict"},
  }};
}

Section data_options(Settings& s) {
  ReadSettings& reading = s.reading;
  return {"Reading and augmentation", {
      {"input-scale", kResults, number(reading.input_scale, "S", kPositive), "Divide the first input by this, such as 255 for uint8 pixels"},
      {"header", kRanks, choice(reading.header, "WHETHER", {"auto", "yes", "no"}), "Whether a table's first line names its columns: auto, yes or no"},
      {"decimal", kResults, choice(reading.decimal, "SIGN", {"auto", "point", "comma"}), "A table's decimal sign: auto, point or comma. The other then separates thousands"},
      {"id-column", kResults, text(reading.id_column, "NAME"), "A table's column that names its rows"},
      {"resize", kResults, numbers(reading.resize, "SIZE|H,W", {1, 16384}), "Resize image files, the shorter side to SIZE"},
      {"crop", kResults, numbers(reading.crop, "SIZE|H,W", {1, 16384}), "Then crop their centre"},
      {"interpolation", kResults, choice(reading.interpolation, "KIND", {"bilinear", "bicubic"}), "bilinear or bicubic"},
      {"orientation", kResults, text(reading.orientation, "AXES"), "Turn volumes so that their axes point this way, such as RAS"},
      {"spacing", kResults, numbers(reading.spacing, "X,Y,Z", {1e-6, 1e6}), "Then resample them to voxels of this size"},
      {"clip", kResults, numbers(reading.clip, "LOW,HIGH", {-1e30, 1e30}), "Then clamp the first input's values"},
      {"augment", kResults, transforms(s.augment.transforms), "hflip, vflip, dflip, rotate:20, crop:4, cutout:1,6, noise:0.1 or color-jitter:0.1,0.3,0.3,0.05. Repeats"},
      {"normalize", kResults, normalisation(s.augment, reading.own_normalisation), "For each channel, after augmenting; or imagenet; or case, case-nonzero or case-joint for each row's own"},
      {"save-augmented", kResults, flag(s.augment.saves_inputs), "Also write every augmented input"},
  }, {"inspect"}};
}

Section case_options(CaseSettings& s) {
  return {"Volumes and large images", {
      {"cases", kResults, flag(s.are_cases), "Segment each row at its own size, into cases/NAME. A window or NIfTI files imply it"},
      {"window", kResults, numbers(s.window, "X,Y,Z", {1, 16384}), "Slide a window of this size over each case"},
      {"overlap", kResults, number(s.overlap, "SHARE", {0, 0.95}), "Of neighbouring windows"},
      {"blend", kResults, choice(s.blend, "KIND", {"gaussian", "constant"}), "How their outputs are weighted: gaussian or constant"},
  }, {"inspect"}};
}

Section site_options(SiteSettings& s) {
  return {"Dropout", {
      {"no-dropout", kResults, flag(s.no_dropout), "One plain evaluation pass"},
      {"attention-dropout", kResults, number(s.attention_rate, "P", kRate), "The rate for all attention, which a file saved in eval mode has lost"},
      {"sites", kResults, texts(s.only, "PATTERN"), "Only these sites, as inspect names them; * matches anything. A file saved in eval mode needs it. Repeats"},
      {"skip-sites", kResults, texts(s.skip, "PATTERN"), "Not these sites. Repeats"},
      {"last-site", kResults, flag(s.only_last), "Only the last site"},
      {"rate", kResults, rates(s.rates, true), "Another rate for these sites, or with P alone for all. Repeats"},
      {"add-dropout", kResults, rates(s.added, false), "Add dropout on the input of these modules. Repeats"},
      {"same-masks", kResults, flag(s.same_masks_for_all_rows), "One mask per sample for all rows"},
  }, {"inspect"}};
}

Section device_options(Settings& s) {
  return {"Devices", {
      {"device", kOwn, choice(s.device, "KIND", {"auto", "cpu", "cuda"}), "auto, cpu or cuda"},
      {"devices", kOwn, numbers(s.devices, "1,2", {0, 127}), "Which of the visible GPUs, in bus order, this node's ranks take"},
      {"threads", kOwn, count(s.threads, 4096), "Compute threads for each rank (its share of the cores)"},
  }, {"devices"}};
}

Section rank_options(Settings& s) {
  return {"Ranks and speed", {
      {"sampler", kResults, choice(s.sampler, "KIND", {"independent", "stratified"}), "independent, or stratified for a smaller error from as many samples"},
      {"tolerance", kResults, number(s.tolerance, "E", kPositive), "A row stops once its standard error is under this; --samples is the cap"},
      {"block-size", kResults, number(s.block_size, "N", {kBlockSamples, 1024}), "The samples in a stratified block, and between two looks at the error"},
      {"precision", kResults, choice(s.precision, "TYPE", {"auto", "fp32", "tf32", "bf16", "fp16"}), "auto, fp32, tf32, bf16 or fp16. On a GPU, auto takes fp16 where the audit allows it"},
      {"split", kRanks, choice(s.split, "WHAT", {"auto", "samples", "rows"}), "What the ranks divide: samples or rows"},
      {"transport", kRanks, choice(s.transport, "NAME", {"auto", "nccl", "mpi"}), "auto, nccl or mpi"},
      {"batch-size", kRanks, count(s.batch_size, INT32_MAX), "Rows in a step (automatic)"},
      {"workers", kOwn, number(s.workers, "N", {0, 1024}), "Threads that read and decode ahead (automatic)"},
      {"timeout", kRanks, number(s.timeout_s, "SECONDS", {1, 1e9}), "A rank that is frozen for this long ends the job"},
  }};
}

Section fault_options(Settings& s) {
  return {"Finding faults", {
      {"no-rewrites", kRanks, flag(s.no_rewrites), "Run the file's own graph, one sample of a few rows at a time"},
      {"no-audit", kRanks, flag(s.no_audit), "Don't compare the running plan with that graph"},
  }};
}
// clang-format on

}  // namespace
}  // namespace values

std::vector<Section> options_of(Settings& settings) {
  return {values::model_options(settings),      values::result_options(settings),
          values::task_options(settings),       values::selection_options(settings),
          values::data_options(settings),       values::case_options(settings.cases),
          values::site_options(settings.sites), values::device_options(settings),
          values::rank_options(settings),       values::fault_options(settings)};
}

Json settings_json(Settings settings, Option::Scope scope) {
  Json json = Json::object();
  for (const Section& section : options_of(settings)) {
    for (const Option& option : section.options) {
      if (option.scope <= scope)
        json[boost::replace_all_copy(option.name, "-", "_")] = option.value.get();
    }
  }
  return json;
}

}  // namespace dropcast
