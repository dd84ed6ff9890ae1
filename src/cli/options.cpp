#include "cli/options.h"

#include <boost/algorithm/string.hpp>
#include <boost/program_options.hpp>
#include <charconv>
#include <sstream>

#include "support/collect.h"
#include "support/errors.h"
#include "support/file.h"
#include "tasks/task.h"

namespace dropcast {
namespace {

namespace po = boost::program_options;
namespace fs = std::filesystem;
using Texts = std::vector<std::string>;

constexpr unsigned kHelpWidth = 100;
constexpr std::string_view kOverview =
    R"(dropcast: Monte Carlo dropout evaluation on many GPUs or CPUs.

Usage: dropcast COMMAND [OPTIONS]

  run              Draw samples for each input row, and write statistics and metrics
  inspect MODEL    List a model's inputs, outputs, dropout sites and frozen norms
  devices          Show where each rank would compute
  report DIR       Rebuild report.html from a run's results
  scaling DIR...   Compare runs on different numbers of ranks

Example:
  mpirun -n 4 dropcast run --model model.pt2 --input x.npy --labels y.npy \
      --task classification --samples 30 --out results

dropcast COMMAND --help lists a command's options; --version gives the version.
Exit codes: 0 done, 2 bad usage or input, 1 any other failure, 75 stopped and resumable.
)";

template <typename Number>
Number parse_number(const std::string& text, std::string_view option) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data(), end, number);
  if (error != std::errc() || stop != end) {
    refuse("{} takes {}, not {:?}", option,
           std::is_floating_point_v<Number> ? "a number" : "a whole number from 0 up", text);
  }
  return number;
}

/// "NAME=PATH" or "PATH". A path that has an "=" in it is taken whole if the file is there.
NamedPath parse_input(const std::string& text, const fs::path& base = {}) {
  const size_t sign = text.find('=');
  if (sign == std::string::npos || sign > text.find('/') ||
      fs::exists(base / text.substr(0, text.rfind(':'))))
    return {"", base / text};
  return {text.substr(0, sign), base / text.substr(sign + 1)};
}

auto* path_value(fs::path& target, const char* name = "FILE") {
  return po::value<std::string>()->value_name(name)->notifier(
      [&target](const std::string& text) { target = text; });
}

auto* inputs_value(std::vector<NamedPath>& target) {
  return po::value<Texts>()->value_name("[NAME=]PATH")->notifier([&target](const Texts& texts) {
    for (const std::string& text : texts) target.push_back(parse_input(text));
  });
}

auto* rates_value(std::vector<NamedRate>& target, const char* option) {
  return po::value<Texts>()
      ->value_name("PATTERN=P")
      ->notifier([&target, option](const Texts& texts) {
        for (const std::string& text : texts) {
          const size_t sign = text.rfind('=');
          if (sign == std::string::npos && std::string_view(option) != "--rate") {
            refuse("{} takes MODULE=P, not {:?}", option, text);
          }
          target.push_back({sign == std::string::npos ? "*" : text.substr(0, sign),
                            parse_number<double>(text.substr(sign + 1), option)});
        }
      });
}

auto* optional_value(std::optional<double>& target, const char* name) {
  return po::value<double>()->value_name(name)->notifier(
      [&target](double number) { target = number; });
}

/// The default that the help shows is the one in `Settings`.
template <typename T>
auto* value(T& target, const char* name) {
  return po::value(&target)->value_name(name)->default_value(target, fmt::to_string(target));
}

template <typename Number>
std::vector<Number> parse_list(const std::string& text, std::string_view option) {
  Texts items;
  boost::split(items, text, boost::is_any_of(","));
  return collect(items, [&](const std::string& item) {
    return parse_number<Number>(boost::trim_copy(item), option);
  });
}

template <typename Number>
auto* list_value(std::vector<Number>& target, const char* name, const char* option) {
  return po::value<std::string>()->value_name(name)->notifier(
      [&target, option](const std::string& text) { target = parse_list<Number>(text, option); });
}

Texts parse_names(const Texts& lists) {
  Texts names;
  boost::split(names, boost::join(lists, ","), boost::is_any_of(","));
  return collect(names, [](const std::string& name) {
    return boost::erase_last_copy(boost::erase_last_copy(boost::trim_copy(name), ".npy"), ".csv");
  });
}

void parse_normalisation(AugmentSettings& settings, std::string text) {
  if (text == "imagenet") text = "0.485,0.456,0.406:0.229,0.224,0.225";
  const size_t colon = text.find(':');
  if (colon == std::string::npos)
    refuse("--normalize takes MEANS:DEVIATIONS, as in 0.5:0.25, or imagenet");
  settings.means = parse_list<double>(text.substr(0, colon), "--normalize");
  settings.deviations = parse_list<double>(text.substr(colon + 1), "--normalize");
}

/// A count for which leaving it out means automatic.
template <typename T>
auto* count_value(T& target, const char* option) {
  return po::value<T>()->value_name("N")->notifier([&target, option](T count) {
    if (count < 1) refuse("{} must be at least 1, not {}", option, count);
    target = count;
  });
}

// clang-format off
po::options_description model_options(Settings& s) {
  po::options_description options("Model and input", kHelpWidth);
  options.add_options()
      ("model", path_value(s.model), "A torch.export or TorchScript file")
      ("input", inputs_value(s.data.inputs), "An array, a table or a folder of images. PATH:KEY picks an array or columns. Repeat it, with names, for a model with several inputs")
      ("output", po::value(&s.output)->value_name("NAME"), "Which of the model's outputs to use")
      ("samples", value(s.samples, "M"), "Stochastic passes for each row");
  return options;
}

po::options_description data_options(Settings& s) {
  po::options_description options("Reading and augmentation", kHelpWidth);
  options.add_options()
      ("input-scale", optional_value(s.reading.input_scale, "S"), "Divide the first input by this, such as 255 for uint8 pixels")
      ("header", value(s.reading.header, "WHETHER"), "Whether a table's first line names its columns: auto, yes or no")
      ("decimal", value(s.reading.decimal, "SIGN"), "A table's decimal sign: auto, point or comma. The other then separates thousands")
      ("id-column", po::value(&s.reading.id_column)->value_name("NAME"), "A table's column that names its rows")
      ("resize", list_value(s.reading.resize, "SIZE|H,W", "--resize"), "Resize image files, the shorter side to SIZE")
      ("crop", list_value(s.reading.crop, "SIZE|H,W", "--crop"), "Then crop their centre")
      ("interpolation", value(s.reading.interpolation, "KIND"), "bilinear or bicubic")
      ("augment", po::value(&s.augment.transforms)->value_name("SPEC"), "hflip, vflip, rotate:20, crop:4, cutout:1,6, noise:0.1 or color-jitter:0.1,0.3,0.3,0.05. Repeats")
      ("normalize", po::value<std::string>()->value_name("MEANS:DEVIATIONS")->notifier([&s](const std::string& text) { parse_normalisation(s.augment, text); }), "For each channel, after augmenting; or imagenet")
      ("save-augmented", po::bool_switch(&s.augment.saves_inputs), "Also write every augmented input");
  return options;
}

po::options_description site_options(SiteSettings& s) {
  po::options_description options("Dropout", kHelpWidth);
  options.add_options()
      ("no-dropout", po::bool_switch(&s.no_dropout), "One plain evaluation pass")
      ("attention-dropout", optional_value(s.attention_rate, "P"), "The rate for all attention, which a file saved in eval mode has lost")
      ("sites", po::value(&s.only)->value_name("PATTERN"), "Only these sites, as inspect names them; * matches anything. A file saved in eval mode needs it. Repeats")
      ("skip-sites", po::value(&s.skip)->value_name("PATTERN"), "Not these sites. Repeats")
      ("last-site", po::bool_switch(&s.only_last), "Only the last site")
      ("rate", rates_value(s.rates, "--rate"), "Another rate for these sites, or with P alone for all. Repeats")
      ("add-dropout", rates_value(s.added, "--add-dropout"), "Add dropout on the input of these modules. Repeats")
      ("same-masks", po::bool_switch(&s.same_masks_for_all_rows), "One mask per sample for all rows");
  return options;
}

po::options_description result_options(Settings& s) {
  const auto set_seed = [&s](const std::string& text) { s.seed = parse_number<uint64_t>(text, "--seed"); };
  po::options_description options("Results", kHelpWidth);
  options.add_options()
      ("out", path_value(s.out, "DIR"), "The folder for the results")
      ("overwrite", po::bool_switch(&s.overwrite), "Replace the results in it, once the new ones are whole")
      ("resume", po::bool_switch(&s.resume), "Continue the run in it, or start if there is none")
      ("rows", path_value(s.data.rows), "Only these row indices, as .npy or text")
      ("seed", po::value<std::string>()->value_name("S")->default_value("0")->notifier(set_seed), "The same seed gives the same masks, on any ranks")
      ("keep", po::value<Texts>()->value_name("NAMES")->notifier([&s](const Texts& lists) { s.keep = parse_names(lists); }), "Write only these arrays, as in entropy,mutual_information; predictions is the table")
      ("save-samples", po::bool_switch(&s.save_samples), "Also write every sample")
      ("checkpoint-every", value(s.checkpoint_every_s, "SECONDS"), "SIGUSR1 also checkpoints, and stops the job")
      ("quiet", po::bool_switch(&s.quiet), "Print errors only")
      ("config", po::value<std::string>()->value_name("FILE"), "Options as an INI file, with paths relative to it. The command line wins");
  return options;
}

po::options_description task_options(Settings& s) {
  po::options_description options("Task and metrics", kHelpWidth);
  options.add_options()
      ("task", value(s.task.name, "TASK"), boost::join(task_names(), ", ").c_str())
      ("labels", path_value(s.data.labels, "PATH"), "The true values, for metrics")
      ("output-kind", value(s.task.output_kind, "KIND"), "logits, probabilities or log-probabilities; for regression mean-variance, mean-log-variance or mean-std")
      ("multi-label", po::bool_switch(&s.task.multi_label), "Each output is a yes or no of its own")
      ("ignore-index", value(s.task.ignore_index, "LABEL"), "A label that the metrics leave out")
      ("top-k", value(s.task.top_k, "K"), "For top-k accuracy")
      ("noise-precision", optional_value(s.task.noise_precision, "TAU"), "Regression: one over the variance of the noise")
      ("coverage", value(s.task.coverage, "LEVEL"), "Of intervals and conformal sets")
      ("calibration-input", inputs_value(s.calibration.inputs), "A separate set, to fit a temperature and conformal sets on")
      ("calibration-labels", path_value(s.calibration.labels, "PATH"), "Its labels")
      ("ood-input", inputs_value(s.ood.inputs), "An out-of-distribution set, for AUROC, AUPR and FPR95")
      ("class-names", path_value(s.task.class_names), "One name on each line")
      ("most-uncertain", count_value(s.task.most_uncertain, "--most-uncertain"), "List this many rows in most_uncertain.csv")
      ("questions", path_value(s.task.questions), "For qa: the questions.json of python -m dropcast.qa")
      ("rank-by", po::value(&s.task.rank_by)->value_name("SCORE"), "The score to list them by, such as mutual_information");
  return options;
}

po::options_description device_options(Settings& s) {
  po::options_description options("Devices", kHelpWidth);
  options.add_options()
      ("device", value(s.device, "KIND"), "auto, cpu or cuda")
      ("devices", list_value(s.devices, "1,2", "--devices"), "Which of the visible GPUs, in bus order, this node's ranks take")
      ("threads", count_value(s.threads, "--threads"), "Compute threads for each rank (its share of the cores)");
  return options;
}

po::options_description rank_options(Settings& s) {
  po::options_description options("Ranks and speed", kHelpWidth);
  options.add_options()
      ("sampler", value(s.sampler, "KIND"), "independent, or stratified for a smaller error from as many samples")
      ("tolerance", optional_value(s.tolerance, "E"), "A row stops once its standard error is under this; --samples is the cap")
      ("block-size", value(s.block_size, "N"), "The samples in a stratified block, and between two looks at the error")
      ("precision", value(s.precision, "TYPE"), "auto, fp32, tf32, bf16 or fp16. On a GPU, auto takes fp16 where the audit allows it")
      ("split", value(s.split, "WHAT"), "What the ranks divide: samples or rows")
      ("transport", value(s.transport, "NAME"), "auto, nccl or mpi")
      ("batch-size", count_value(s.batch_size, "--batch-size"), "Rows in a step (automatic)")
      ("workers", po::value<int>()->value_name("N")->notifier([&s](int n) { s.workers = n; }), "Threads that read and decode ahead (automatic)")
      ("timeout", value(s.timeout_s, "SECONDS"), "A rank that is frozen for this long ends the job");
  return options;
}

po::options_description fault_options(Settings& s) {
  po::options_description options("Finding faults", kHelpWidth);
  options.add_options()
      ("no-rewrites", po::bool_switch(&s.no_rewrites), "Run the file's own graph, one sample of a few rows at a time")
      ("no-audit", po::bool_switch(&s.no_audit), "Don't compare the running plan with that graph");
  return options;
}
// clang-format on

/// Adds the command's options, and returns its usage line.
std::string describe(Command& command, po::options_description& options,
                     po::positional_options_description& positional) {
  Settings& settings = command.settings;
  options.add_options()("help,h", "Show this help");
  if (command.name == "run") {
    options.add(model_options(settings))
        .add(result_options(settings))
        .add(task_options(settings))
        .add(data_options(settings));
    options.add(site_options(settings.sites))
        .add(device_options(settings))
        .add(rank_options(settings))
        .add(fault_options(settings));
    return "run --model FILE --input PATH --out DIR [OPTIONS]";
  }
  if (command.name == "inspect") {
    options.add_options()("graph", po::bool_switch(&command.shows_graph),
                          "Also print the planned program");
    options.add(model_options(settings))
        .add(data_options(settings))
        .add(site_options(settings.sites));
    positional.add("model", 1);
    return "inspect MODEL [OPTIONS]";
  }
  if (command.name == "devices") {
    options.add(device_options(settings));
    return "devices [OPTIONS]";
  }
  if (command.name != "report" && command.name != "scaling") {
    refuse("{:?} is not a command. There are run, inspect, devices, report and scaling",
           command.name);
  }
  options.add_options()("dir", po::value(&command.folders)->value_name("DIR")->required(),
                        "The results of a run");
  positional.add("dir", command.name == "report" ? 1 : -1);
  if (command.name == "report") return "report DIR";
  options.add_options()("out", path_value(settings.out, "DIR"),
                        "Where scaling.csv and scaling.svg go (here)");
  options.add_options()("overwrite", po::bool_switch(&settings.overwrite),
                        "Replace them if they are there");
  return "scaling DIR... [OPTIONS]";
}

po::parsed_options read_config(const fs::path& path, const po::options_description& options) {
  std::istringstream lines(File::read(path, "config").text());
  // Boost would take a "#" inside a path for a comment, and sections as prefixes of the names.
  po::parsed_options parsed(&options);
  for (std::string line; std::getline(lines, line);) {
    boost::trim(line);
    if (line.empty() || line.find_first_of("#;[") == 0) continue;
    const size_t sign = line.find('=');
    std::string name = boost::to_lower_copy(boost::trim_copy(line.substr(0, sign)));
    boost::replace_all(name, "_", "-");
    std::string given = sign == std::string::npos ? "true" : line.substr(sign + 1);
    given = boost::trim_copy(given.substr(0, given.find(" #")));
    if (given.size() > 1 && given.front() == '"' && given.back() == '"')
      given = given.substr(1, given.size() - 2);
    const po::option_description* option = options.find_nothrow(name, false);
    if (option == nullptr) refuse("{} has the unknown option {:?}", path.string(), name);
    if (given.empty())
      refuse("{} gives no value for {}. Give one, or remove the line", path.string(), name);
    const std::string kind = option->format_parameter();
    const fs::path base = fs::absolute(path).parent_path();
    if (kind == "[NAME=]PATH") {
      const NamedPath input = parse_input(given, base);
      given = (input.name.empty() ? "" : input.name + "=") + input.path.string();
    } else if (kind == "FILE" || kind == "PATH" || kind == "DIR") {
      given = base / given;
    }
    parsed.options.emplace_back(name, Texts{given});
  }
  return parsed;
}

}  // namespace

Command parse_command(const Texts& arguments) {
  if (arguments.empty()) refuse("a command is needed. Try dropcast --help");
  Command command{arguments[0], {}, {}, false, {}};
  if (command.name == "--help" || command.name == "-h" || command.name == "help")
    command.reply = kOverview;
  if (command.name == "--version") command.reply = "dropcast " DROPCAST_VERSION "\n";
  if (!command.reply.empty()) return command;
  po::options_description options(kHelpWidth);
  po::positional_options_description positional;
  const std::string usage = describe(command, options, positional);
  try {
    po::variables_map values;
    po::store(
        po::command_line_parser(Texts(arguments.begin() + 1, arguments.end()))
            .options(options)
            .positional(positional)
            .style(po::command_line_style::default_style & ~po::command_line_style::allow_guessing)
            .run(),
        values);
    if (values.contains("help")) {
      command.reply = (std::ostringstream() << "Usage: dropcast " << usage << "\n\n"
                                            << options)
                          .str();
      return command;
    }
    if (values.contains("config"))
      po::store(read_config(values["config"].as<std::string>(), options), values);
    po::notify(values);
  } catch (const po::error& error) {
    refuse("{}. See dropcast {} --help", error.what(), command.name);
  }
  if (command.name == "inspect" && command.settings.model.empty())
    refuse("inspect needs a model file");
  return command;
}

}  // namespace dropcast
