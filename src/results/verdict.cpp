#include "results/verdict.h"

#include "results/html.h"
#include "support/errors.h"

namespace dropcast {
namespace {

double number_at(const Json& summary, const std::string& folder, const std::string& name) {
  const Json::json_pointer place = Json::json_pointer(folder) / name;
  return summary.contains(place) && summary[place].is_number() ? summary[place].get<double>() : NAN;
}

bool is_a_loss(const std::string& metric) {
  static const std::set<std::string> losses = {"nll",
                                               "brier",
                                               "ece",
                                               "adaptive_ece",
                                               "aurc",
                                               "augrc",
                                               "risk_at_80_coverage",
                                               "rmse",
                                               "mae",
                                               "calibration_error"};
  return losses.contains(metric);
}

std::string in_a_sentence(const std::string& metric) {
  std::string title = html::plain_title_of(metric);
  if (std::islower(title.at(1)) != 0 && metric != "pearson")
    title[0] = static_cast<char>(std::tolower(title[0]));
  return title;
}

/// "made the calibration worse (ECE 0.061, and 0.012 without dropout)".
std::string finding(const Contrast& metric, std::string_view what) {
  const std::string numbers = fmt::format("({} {:.3g}, and {:.3g} without dropout)",
                                          in_a_sentence(metric.name), metric.sampled, metric.plain);
  if (std::isnan(metric.difference_reach))
    return fmt::format("has no interval for the {} {}", what, numbers);
  if (metric.verdict() == 0) return fmt::format("did not clearly change the {} {}", what, numbers);
  return fmt::format("made the {} {} {}", what, metric.verdict() > 0 ? "better" : "worse", numbers);
}

/// The last doubling shows what is left to gain. That is little if it is under a standard error.
std::string on_the_count(const Json& summary) {
  const auto n_samples = summary.at("settings").at("samples").get<int64_t>();
  for (const char* name : {"nll", "rmse", "pearson"}) {
    const Json curve =
        summary.value(Json::json_pointer("/by_samples/metrics") / name, Json::array());
    const double reach = Contrast(summary, name).sampled_reach;
    if (curve.size() < 2 || std::isnan(reach) || !curve.back()[1].is_number()) continue;
    const auto half = std::find_if(curve.rbegin(), curve.rend(), [&](const Json& point) {
      return 2 * point[0].get<int64_t>() <= n_samples;
    });
    const bool is_settled =
        std::abs(curve.back()[1].get<double>() - (*half)[1].get<double>()) <= reach / 2;
    return is_settled ? fmt::format("; {} samples were enough", n_samples)
                      : fmt::format("; more than {} samples would still change the {}", n_samples,
                                    in_a_sentence(name));
  }
  const double share = number_at(summary, "/convergence", "share_may_flip");
  if (n_samples == 1) return {};
  if (!std::isnan(share)) {
    // With two digits, 100 would be 1e+02.
    return fmt::format("; more samples could still flip {:.{}g}% of the predictions", 100 * share,
                       share < 0.99 ? 2 : 3);
  }
  return fmt::format("; a row's Monte Carlo error is {:.2g} on average",
                     number_at(summary, "/convergence", "mean_standard_error"));
}

}  // namespace

Contrast::Contrast(const Json& summary, std::string name)
    : name(std::move(name)),
      sampled(number_at(summary, "/metrics", this->name)),
      plain(number_at(summary, "/plain_metrics", this->name)),
      sampled_reach(number_at(summary, "/intervals/sampled", this->name)),
      plain_reach(number_at(summary, "/intervals/plain", this->name)),
      difference_reach(number_at(summary, "/intervals/difference", this->name)),
      target(this->name == "coverage" ? number_at(summary, "/settings", "coverage") : NAN) {}

int Contrast::verdict() const {
  if (!(std::abs(sampled - plain) > difference_reach + 1e-6 * std::abs(plain))) return 0;
  if (!std::isnan(target)) return std::abs(sampled - target) < std::abs(plain - target) ? 1 : -1;
  return (sampled < plain) == is_a_loss(name) ? 1 : -1;
}

std::string verdict_sentence(const Json& summary) {
  const Json& metrics = summary.at("metrics");
  if (metrics.empty())
    return "Without labels, this run shows the uncertainty but not whether it is right" +
           on_the_count(summary) + ".";
  const Contrast first(summary, metrics.begin().key());
  if (std::isnan(first.plain))
    return fmt::format("The run gave {} {:.3g}, with no plain pass beside it{}.",
                       in_a_sentence(first.name), first.sampled, on_the_count(summary));
  std::string text = "Sampling " + finding(first, "predictions");
  for (const char* name : {"ece", "calibration_error"}) {
    if (const Contrast second(summary, name); !std::isnan(second.plain))
      text += " and " + finding(second, "calibration");
  }
  return text + on_the_count(summary) + ".";
}

}  // namespace dropcast
