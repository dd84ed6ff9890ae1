#pragma once

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "dropcast/settings.h"

namespace dropcast {

using Texts = std::vector<std::string>;

/// One option of a job, bound to its place in a `Settings`.
struct Option {
  /// Each implies those after it.
  enum class Scope : uint8_t {
    kResults,  ///< It changes what is stored, so a resumed run must keep it.
    kRanks,    ///< All ranks must have the same.
    kOwn,
  };
  /// How it is read, shown and checked.
  struct Value {
    /// For the help, and empty for a switch. FILE, PATH, DIR and [NAME=]PATH are paths.
    std::string placeholder;
    /// Takes the option's name, for messages, and what was given. So does `check`.
    std::function<void(const std::string&, const Texts&)> set;
    std::function<nlohmann::ordered_json()> get;
    std::function<void(const std::string&)> check;
    bool repeats = false;
    bool shows_default = false;
  };

  std::string name;
  Scope scope = Scope::kResults;
  Value value;
  std::string help;
};

struct Section {
  std::string title;
  std::vector<Option> options;
  /// The commands that take it, beside `run`.
  Texts commands;
};

/// The table of all options. `settings` must outlive it.
std::vector<Section> options_of(Settings& settings);

/// The values of the options that reach as far as `scope`, by their names with underscores.
nlohmann::ordered_json settings_json(Settings settings, Option::Scope scope);

/// The first, and an ensemble's other members.
inline std::vector<std::filesystem::path> models_of(const Settings& settings) {
  std::vector<std::filesystem::path> models = settings.more_models;
  models.insert(models.begin(), settings.model);
  return models;
}

/// Whether `--keep` leaves that result in.
inline bool keeps_result(const Settings& settings, const std::string& name) {
  return settings.keep.empty() || std::ranges::count(settings.keep, name) > 0;
}

/// "NAME=PATH" or "PATH". A path that has an "=" in it is taken whole if the file is there.
NamedPath parse_input(const std::string& text, const std::filesystem::path& base = {});
/// The other way.
std::string input_text(const NamedPath& input);

}  // namespace dropcast
