#include "cli/command.h"

#include <boost/algorithm/string.hpp>
#include <boost/program_options.hpp>
#include <sstream>

#include "options/values.h"
#include "support/errors.h"
#include "support/file.h"

namespace dropcast {
namespace {

namespace po = boost::program_options;
namespace fs = std::filesystem;

constexpr unsigned kHelpWidth = 100;
constexpr std::string_view kOverview =
    R"(dropcast: Monte Carlo dropout evaluation on many GPUs or CPUs.

Usage: dropcast COMMAND [OPTIONS]

  run              Draw samples for each input row, and write statistics and metrics
  inspect MODEL    List a model's inputs, outputs, dropout sites and frozen norms
  devices          Show where each rank would compute
  report DIR       Rebuild report.html from a run's results
  compare NAME=DIR,DIR... NAME=DIR...
                   Tabulate methods by metrics, over their runs
  scaling DIR...   Compare runs on different numbers of ranks

Example:
  mpirun -n 4 dropcast run --model model.pt2 --input x.npy --labels y.npy \
      --task classification --samples 30 --out results

dropcast COMMAND --help lists a command's options; --version gives the version.
Exit codes: 0 done, 2 bad usage or input, 1 any other failure, 75 stopped and resumable.
)";

po::value_semantic* semantic_of(const Option& option) {
  const auto set = std::bind_front(option.value.set, "--" + option.name);
  if (option.value.placeholder.empty()) {
    return po::bool_switch()->notifier([set](bool is_on) {
      if (is_on) set(Texts());
    });
  }
  if (option.value.repeats)
    return po::value<Texts>()->value_name(option.value.placeholder)->notifier(set);
  auto* value = po::value<std::string>()->value_name(option.value.placeholder);
  if (option.value.shows_default)
    value->default_value(boost::erase_all_copy(option.value.get().dump(), "\""));
  return value->notifier([set](const std::string& text) { set(Texts{text}); });
}

void add_section(po::options_description& options, const Section& section) {
  po::options_description group(section.title, kHelpWidth);
  for (const Option& option : section.options)
    group.add_options()(option.name.c_str(), semantic_of(option), option.help.c_str());
  options.add(group);
}

/// For a command that reads the results of runs, and writes those files.
void add_outputs(Settings& settings, po::options_description& options, const char* help) {
  options.add_options()("out", semantic_of({"out", {}, values::path(settings.out, "DIR")}), help)(
      "overwrite", po::bool_switch(&settings.overwrite), "Replace them if they are there");
}

/// Adds the command's options, and returns its usage line.
std::string describe(Command& command, po::options_description& options,
                     po::positional_options_description& positional) {
  const auto add_operands = [&](const char* name, int n_most, const char* help) {
    options.add_options()("dir", po::value(&command.operands)->value_name(name)->required(), help);
    positional.add("dir", n_most);
  };
  options.add_options()("help,h", "Show this help");
  for (const Section& section : options_of(command.settings)) {
    if (command.name == "run" || std::ranges::count(section.commands, command.name) > 0)
      add_section(options, section);
  }
  if (command.name == "run") {
    options.add_options()(
        "config", po::value<std::string>()->value_name("FILE"),
        "Options as an INI file, with paths relative to it. The command line wins");
    return "run --model FILE --input PATH --out DIR [OPTIONS]";
  }
  if (command.name == "inspect") {
    options.add_options()("graph", po::bool_switch(&command.shows_graph),
                          "Also print the planned program");
    positional.add("model", 1);
    return "inspect MODEL [OPTIONS]";
  }
  if (command.name == "devices") return "devices [OPTIONS]";
  if (command.name == "report") {
    add_operands("DIR", 1, "The results of a run");
    return "report DIR";
  }
  if (command.name == "scaling") {
    add_operands("DIR", -1, "The results of a run");
    add_outputs(command.settings, options, "Where scaling.csv and scaling.svg go (here)");
    return "scaling DIR... [OPTIONS]";
  }
  if (command.name == "compare") {
    add_operands("NAME=DIR,DIR", -1, "A method, and the results of its runs");
    add_outputs(command.settings, options, "Where compare.csv, .tex and .html go (here)");
    return "compare NAME=DIR,DIR... NAME=DIR... [OPTIONS]";
  }
  refuse("{:?} is not a command. There are run, inspect, devices, report, compare and scaling",
         command.name);
}

/// Without its comment and its quotes. No comment starts between those.
std::string config_value(const std::string& text) {
  const size_t opening = text.find('"');
  const bool is_quoted = opening != std::string::npos && opening == text.find_first_not_of(" \t");
  const size_t closing = is_quoted ? text.find('"', opening + 1) : std::string::npos;
  std::string value =
      boost::trim_copy(text.substr(0, text.find(" #", closing == std::string::npos ? 0 : closing)));
  if (value.size() > 1 && value.front() == '"' && value.back() == '"')
    return value.substr(1, value.size() - 2);
  return value;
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
    std::string given = sign == std::string::npos ? "true" : config_value(line.substr(sign + 1));
    const po::option_description* option = options.find_nothrow(name, false);
    if (option == nullptr) refuse("{} has the unknown option {:?}", path.string(), name);
    if (given.empty())
      refuse("{} gives no value for {}. Give one, or remove the line", path.string(), name);
    const std::string kind = option->format_parameter();
    const fs::path base = fs::absolute(path).parent_path();
    if (kind == "[NAME=]PATH") {
      given = input_text(parse_input(given, base));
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
    Texts words(arguments.begin() + 1, arguments.end());
    // Open MPI 5's mpirun has an option of that name, and respells ours too.
    std::ranges::replace(words, "--rankby", "--rank-by");
    po::store(
        po::command_line_parser(words)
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
  if (command.name == "inspect" &&
      (command.settings.model.empty() || !command.settings.more_models.empty()))
    refuse("inspect needs a model file, and takes only one");
  return command;
}

}  // namespace dropcast
