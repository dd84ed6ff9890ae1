#include "options/values.h"

namespace dropcast {

NamedPath parse_input(const std::string& text, const std::filesystem::path& base) {
  const size_t sign = text.find('=');
  if (sign == std::string::npos || sign > text.find('/') ||
      std::filesystem::exists(base / text.substr(0, text.rfind(':'))))
    return {"", base / text};
  return {text.substr(0, sign), base / text.substr(sign + 1)};
}

std::string input_text(const NamedPath& input) {
  return (input.name.empty() ? "" : input.name + "=") + input.path.string();
}

namespace values {

Value flag(bool& target) {
  return {"", [&target](const std::string&, const Texts&) { target = true; },
          [&target] { return Json(target); }};
}

Value text(std::string& target, const char* placeholder) {
  return {placeholder, [&target](const std::string&, const Texts& given) { target = given[0]; },
          [&target] { return Json(target); }};
}

Value texts(Texts& target, const char* placeholder) {
  return {placeholder,
          [&target](const std::string&, const Texts& given) { target = given; },
          [&target] { return Json(target); },
          {},
          true};
}

Value choice(std::string& target, const char* placeholder, Texts choices) {
  Value value = text(target, placeholder);
  value.check = [&target, choices = std::move(choices)](const std::string& option) {
    if (std::ranges::count(choices, target) > 0) return;
    refuse("{} must be one of {}, not {:?}", option, fmt::join(choices, ", "), target);
  };
  value.shows_default = true;
  return value;
}

Value path(std::filesystem::path& target, const char* placeholder) {
  return {placeholder, [&target](const std::string&, const Texts& given) { target = given[0]; },
          [&target] { return Json(target); }};
}

Value inputs(std::vector<NamedPath>& target) {
  const auto set = [&target](const std::string&, const Texts& given) {
    target = collect(given, [](const std::string& text) { return parse_input(text); });
  };
  const auto get = [&target]() -> Json { return collect(target, input_text); };
  return {"[NAME=]PATH", set, get, {}, true};
}

Value rates(std::vector<NamedRate>& target, bool may_be_for_all) {
  const auto set = [&target, may_be_for_all](const std::string& option, const Texts& given) {
    for (const std::string& text : given) {
      const size_t sign = text.rfind('=');
      if (sign == std::string::npos && !may_be_for_all)
        refuse("{} takes MODULE=P, not {:?}", option, text);
      target.push_back({sign == std::string::npos ? "*" : text.substr(0, sign),
                        parse_number<double>(option, text.substr(sign + 1))});
    }
  };
  const auto get = [&target]() -> Json {
    return collect(target, [](const NamedRate& named) {
      return fmt::format("{}={}", named.pattern, named.rate);
    });
  };
  const auto check = [&target](const std::string& option) {
    for (const NamedRate& named : target) kRate.check(option, named.rate);
  };
  return {"PATTERN=P", set, get, check, true};
}

Value scaling(std::vector<double>& means, std::vector<double>& deviations) {
  const auto set = [&means, &deviations](const std::string& option, const Texts& given) {
    const size_t colon = given[0].find(':');
    if (colon == std::string::npos) refuse("{} takes MEANS:DEVIATIONS, as in 0.5:0.25", option);
    means = parse_list<double>(option, given[0].substr(0, colon));
    deviations = parse_list<double>(option, given[0].substr(colon + 1));
  };
  const auto check = [&means, &deviations](const std::string& option) {
    for (const double mean : means) Bounds<double>{-1e30, 1e30}.check("a mean of " + option, mean);
    for (const double deviation : deviations)
      kPositive.check("a deviation of " + option, deviation);
    if (means.size() != deviations.size()) refuse("{} needs as many deviations as means", option);
  };
  return {"MEANS:DEVIATIONS", set,
          [&means, &deviations] { return Json::array({means, deviations}); }, check};
}

}  // namespace values
}  // namespace dropcast
