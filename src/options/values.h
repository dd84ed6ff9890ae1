// The kinds of value that an option can have. Each refers to its target.

#pragma once

#include <boost/algorithm/string.hpp>
#include <charconv>

#include "options/option.h"
#include "support/collect.h"
#include "support/errors.h"

namespace dropcast::values {

using Value = Option::Value;
using Json = nlohmann::ordered_json;

template <typename Number>
Number parse_number(const std::string& option, const std::string& text) {
  Number number{};
  const char* end = text.data() + text.size();
  const auto [stop, error] = std::from_chars(text.data() + text.starts_with('+'), end, number);
  if (error == std::errc() && stop == end) return number;
  refuse("{} takes {}{}, not {:?}", option,
         std::is_floating_point_v<Number> ? "a number" : "a whole number",
         std::is_unsigned_v<Number> ? " from 0 up" : "", text);
}

template <typename Number>
std::vector<Number> parse_list(const std::string& option, const std::string& text) {
  Texts items;
  boost::split(items, text, boost::is_any_of(","));
  return collect(items, [&](const std::string& item) {
    return parse_number<Number>(option, boost::trim_copy(item));
  });
}

template <typename Number>
struct Bounds {
  Number least = std::numeric_limits<Number>::lowest();
  Number most = std::numeric_limits<Number>::max();

  void check(const std::string& option, Number number) const {
    if (number >= least && number <= most) return;
    refuse("{} must be from {} to {}, not {}", option, least, most, number);
  }
};
constexpr Bounds<double> kPositive{1e-30, 1e30};
constexpr Bounds<double> kRate{0, 1};

template <typename Number>
  requires std::is_arithmetic_v<Number>
Value number(Number& target, const char* placeholder, Bounds<Number> bounds = {}) {
  return {placeholder,
          [&target](const std::string& option, const Texts& texts) {
            target = parse_number<Number>(option, texts[0]);
          },
          [&target] { return Json(target); },
          [&target, bounds](const std::string& option) { bounds.check(option, target); },
          false,
          true};
}

template <typename Number>
Value number(std::optional<Number>& target, const char* placeholder, Bounds<Number> bounds) {
  return {placeholder,
          [&target](const std::string& option, const Texts& texts) {
            target = parse_number<Number>(option, texts[0]);
          },
          [&target] { return target ? Json(*target) : Json(); },
          [&target, bounds](const std::string& option) {
            if (target) bounds.check(option, *target);
          }};
}

/// It is 0, for automatic or none, only if it is left out.
template <typename Number>
Value count(Number& target, std::type_identity_t<Number> most) {
  Value value = number(target, "N", {0, most});
  value.set = [&target](const std::string& option, const Texts& texts) {
    target = parse_number<Number>(option, texts[0]);
    if (target < 1) refuse("{} must be at least 1, not {}", option, target);
  };
  value.shows_default = false;
  return value;
}

template <typename Number>
Value numbers(std::vector<Number>& target, const char* placeholder, Bounds<Number> bounds) {
  return {placeholder,
          [&target](const std::string& option, const Texts& texts) {
            target = parse_list<Number>(option, texts[0]);
          },
          [&target] { return Json(target); },
          [&target, bounds](const std::string& option) {
            for (const Number number : target) bounds.check(option, number);
          }};
}

Value flag(bool& target);
Value text(std::string& target, const char* placeholder);
Value texts(Texts& target, const char* placeholder);
Value choice(std::string& target, const char* placeholder, Texts choices);
Value path(std::filesystem::path& target, const char* placeholder = "FILE");
Value inputs(std::vector<NamedPath>& target);
/// With `may_be_for_all`, a rate without a pattern is for all sites.
Value rates(std::vector<NamedRate>& target, bool may_be_for_all);
/// MEANS:DEVIATIONS.
Value scaling(std::vector<double>& means, std::vector<double>& deviations);

}  // namespace dropcast::values
