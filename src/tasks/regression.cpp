// The samples of a row, each with Gaussian noise around it, form a mixture.

#include <boost/math/distributions/normal.hpp>
#include <numbers>

#include "data/dataset.h"
#include "support/errors.h"
#include "tasks/kinds.h"
#include "tasks/label_scale.h"
#include "tasks/ranking.h"

namespace dropcast {
namespace {

constexpr int kLevels = 15;

class Regression final : public Task {
 public:
  Regression(TaskSettings settings, const Analysis& model)
      : settings_(std::move(settings)),
        predicts_noise_(settings_.output_kind.starts_with("mean-")),
        shape_(model.outputs[0].row_shape),
        dtype_(is_scaled() ? at::kDouble : result_dtype(model.outputs[0].dtype)),
        has_padding_(model.tokens.padding.has_value()) {
    model.tokens.require_certain();
    if (!predicts_noise_ && settings_.output_kind != "auto") {
      refuse("--output-kind {} is not for --task regression", settings_.output_kind);
    }
    if (predicts_noise_ && settings_.noise_precision) {
      refuse("give either --noise-precision or an --output-kind with a variance, not both");
    }
    if (!predicts_noise_ || model.outputs.size() != 2 || model.outputs[1].row_shape != shape_) {
      only_output(model, "regression");
      if (predicts_noise_) halve_shape();
    }
    if (has_padding_ && shape_ != model.outputs[0].row_shape)
      refuse("with padding, the mean and the variance must be two outputs. Return them so");
    const int64_t n_scales = std::ssize(settings_.target_means);
    if (n_scales > 1 && (shape_.empty() || shape_[0] != n_scales)) {
      refuse(
          "--target-scale has {} means, but a row's targets have the shape {}. Give one, or one "
          "for each along the first axis",
          n_scales, shape_text(shape_));
    }
  }

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const override {
    return finite_labels(labels, shape_, row_ids);
  }

  // The labels are NaN there.
  bool ignores_padding() const override { return has_padding_; }
  std::optional<double> blank_output() const override { return 1; }

  // The means, then with noise its variances, then with labels too their cumulative probabilities.
  Features features(const Tensors& outputs, const at::Tensor& labels) const override {
    Tensors parts = collect(outputs, [&](const at::Tensor& output) {
      return output.reshape({output.size(0), output.size(1), -1}).to(dtype_);
    });
    if (!has_noise()) return {in_real_units(parts[0], false), {}};
    if (predicts_noise_ && parts.size() == 1) parts = parts[0].chunk(2, 2);
    parts.resize(2);
    parts[1] = in_real_units(noise_variance(parts[1], parts[0]), true);
    parts[0] = in_real_units(parts[0], false);
    if (!labels.defined()) return {at::cat(parts, 2), {}};
    const at::Tensor variance = parts[1].to(at::kDouble);
    const at::Tensor z = (labels.reshape({labels.size(0), 1, -1}) - parts[0]) / variance.sqrt();
    parts.push_back(at::special_ndtr(z).nan_to_num_().to(dtype_));
    return {at::cat(parts, 2),
            (z.square() + (2 * std::numbers::pi * variance).log()).nansum(2) / -2};
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    if (predicts_noise_) return {{"samples", shape_}, {"samples.aleatoric_variance", shape_}};
    return {{"samples", shape_}};
  }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    const int64_t n = c10::multiply_integers(shape_);
    const auto part = [&](const at::Tensor& all, int64_t index) {
      return all.narrow(1, index * n, n)
          .to(dtype_)
          .reshape(with_rows(batch.row_ids.size(0), shape_));
    };
    Arrays arrays{{"mean", part(estimate.mean, 0)}, {"variance", part(estimate.variance, 0)}};
    if (has_noise()) arrays.push_back({"aleatoric_variance", part(estimate.mean, 1)});
    if (estimate.log_density.defined()) {
      arrays.push_back({"label_quantile", part(estimate.mean, 2)});
      arrays.push_back({"log_likelihood", estimate.log_density});
    }
    return arrays;
  }

  std::vector<std::string> scored_arrays() const override {
    return {"mean", "label_quantile", "log_likelihood"};
  }

  std::vector<std::string> arrays_read(bool is_scored) const override {
    if (!is_scored) return {};
    return {"mean", "variance", "aleatoric_variance", "label_quantile", "log_likelihood"};
  }

  std::vector<std::string> calibrated_arrays() const override {
    return {"conformal_lower", "conformal_upper"};
  }

  Columns columns(const SetArrays& set, Range rows) const override {
    Columns columns;
    const at::Tensor mean = set.read("mean", rows);
    const at::Tensor deviation = total_variance(set, rows).sqrt().to(dtype_);
    const at::Tensor reach =
        deviation * quantile(boost::math::normal(), (1 + settings_.coverage) / 2);
    add_value_columns(columns, "mean", mean);
    if (set.has("labels")) add_value_columns(columns, "label", set.read("labels", rows));
    columns.push_back({"epistemic_variance", set.row_means(set.read("variance", rows), rows), 1});
    if (predicts_noise_) {
      columns.push_back(
          {"aleatoric_variance", set.row_means(set.read("aleatoric_variance", rows), rows), 1});
      columns.push_back({"total_variance", set.row_means(total_variance(set, rows), rows), 1});
    }
    add_value_columns(columns, "deviation", deviation);
    add_value_columns(columns, "lower", mean - reach);
    add_value_columns(columns, "upper", mean + reach);
    return columns;
  }

  std::vector<std::string> scores() const override {
    if (!predicts_noise_) return {"epistemic_variance"};
    return {"epistemic_variance", "aleatoric_variance", "total_variance"};
  }

  Json score(const SetArrays& set, const Source& labels) const override {
    const at::Tensor levels = at::cat({at::linspace(0.05, 0.95, kLevels, at::kDouble),
                                       at::full({1}, settings_.coverage, at::kDouble)});
    at::Tensor n_inside = at::zeros_like(levels);
    at::Tensor sums = at::zeros({3}, at::kDouble);
    double n_values = 0;
    for_each_chunk(labels, [&](Range rows) {
      const at::Tensor miss = labels.read(rows) - set.read("mean", rows);
      n_values += (~miss.isnan()).sum().item<double>();
      sums[0] += miss.square().nansum();
      sums[1] += miss.abs().nansum();
      if (has_noise()) sums[2] += set.read("log_likelihood", rows).sum();
      if (!has_noise() && !set.has("variance")) return;
      const at::Tensor quantile =
          has_noise() ? set.read("label_quantile", rows).to(at::kDouble)
                      : at::special_ndtr((miss / set.read("variance", rows).sqrt()).nan_to_num());
      const at::Tensor width = (2 * quantile - 1).abs().masked_fill(miss.isnan(), INFINITY);
      for (int64_t i = 0; i <= kLevels; ++i) n_inside[i] += (width <= levels[i]).sum();
    });
    Json metrics = {{"rmse", std::sqrt(sums[0].item<double>() / n_values)},
                    {"mae", sums[1].item<double>() / n_values}};
    Json curves = Json::object();
    if (has_noise()) {
      metrics["log_likelihood"] = sums[2].item<double>() / static_cast<double>(labels.n_rows());
      metrics["nll"] = -metrics["log_likelihood"].get<double>();
    }
    if (has_noise() || set.has("variance")) {
      const at::Tensor observed = n_inside / n_values;
      metrics["coverage"] = observed[kLevels].item<double>();
      metrics["calibration_error"] =
          (observed - levels).narrow(0, 0, kLevels).abs().mean().item<double>();
      for (int64_t i = 0; i < kLevels; ++i) {
        curves["interval_coverage"].push_back(
            {levels[i].item<double>(), observed[i].item<double>()});
      }
    }
    return {{"metrics", metrics}, {"curves", curves}};
  }

  Json score_samples(const at::Tensor& samples, const at::Tensor& labels) const override {
    const at::Tensor truth = labels.view({labels.size(0), -1});
    const at::Tensor misses = samples.narrow(2, 0, truth.size(1)) - truth;
    Json metrics = {{"rmse", misses.mean(0).square().nanmean().sqrt().item<double>()}};
    if (!has_noise()) return metrics;
    const at::Tensor variance = predicts_noise_ ? samples.slice(2, truth.size(1))
                                                : in_real_units(noise_variance({}, misses), true);
    const at::Tensor logs =
        (misses.square() / variance + (2 * std::numbers::pi * variance).log()).nansum(2) / -2;
    metrics["nll"] = std::log(samples.size(0)) - logs.logsumexp(0).mean().item<double>();
    return metrics;
  }

  at::Tensor row_errors(const SetArrays& set, Range rows) const override {
    return (set.read("labels", rows) - set.read("mean", rows))
        .view({rows.size(), -1})
        .square()
        .nanmean(1)
        .sqrt();
  }

  void conclude(const SetArrays& main, Json& summary) const override {
    const SetArrays set = main.with_prefix(kCalibrationPrefix);
    for (const SetArrays* labelled : {&main, &set}) {
      const std::string doubt = labelled->has("labels") ? doubt_label_scale(*labelled) : "";
      if (!doubt.empty()) summary["warnings"].push_back(doubt);
    }
    if (!set.has("labels")) return;
    const Range all{0, set.n_rows()};
    const at::Tensor z =
        ((set.read("labels", all) - set.read("mean", all)).abs() / spread(set, all))
            .reshape({all.end, -1});
    const auto bounds = collect(z.unbind(1), [&](const at::Tensor& scores) {
      return conformal_quantile(scores, settings_.coverage);
    });
    summary["calibration"] = {
        {"std_scale", z.square().mean().sqrt().item<double>()},
        {"conformal", store_intervals(main, at::tensor(bounds, at::kDouble).reshape(shape_))}};
    if (settings_.fits_noise)
      summary["calibration"]["noise_precision"] = settings_.noise_precision.value_or(0);
  }

 private:
  bool has_noise() const { return predicts_noise_ || settings_.noise_precision; }

  bool is_scaled() const { return !settings_.target_means.empty(); }

  void halve_shape() {
    if (shape_.empty() || shape_[0] % 2 != 0) {
      refuse(
          "--output-kind {} needs two outputs of one shape, or one with two halves along axis 1. "
          "A row of the model's has the shape {}",
          settings_.output_kind, shape_text(shape_));
    }
    shape_[0] /= 2;
  }

  /// For [rows, samples, values]. The scales stay numbers, so that a GPU need not be sent them.
  at::Tensor in_real_units(const at::Tensor& values, bool is_variance) const {
    if (!is_scaled()) return values;
    Tensors targets = values.chunk(std::ssize(settings_.target_means), 2);
    for (size_t i = 0; i < targets.size(); ++i) {
      const double deviation = settings_.target_deviations[i];
      targets[i] = is_variance ? targets[i] * (deviation * deviation)
                               : targets[i] * deviation + settings_.target_means[i];
    }
    return at::cat(targets, 2);
  }

  at::Tensor noise_variance(const at::Tensor& predicted, const at::Tensor& mean) const {
    if (settings_.noise_precision) return at::full_like(mean, 1 / *settings_.noise_precision);
    if (settings_.output_kind == "mean-log-variance") return predicted.exp();
    // A NaN ends the job, naming the row.
    const at::Tensor checked = predicted.masked_fill(predicted <= 0, NAN);
    return settings_.output_kind == "mean-std" ? checked.square() : checked;
  }

  at::Tensor total_variance(const SetArrays& set, Range rows) const {
    const at::Tensor epistemic = set.read("variance", rows).to(at::kDouble);
    return has_noise() ? epistemic + set.read("aleatoric_variance", rows) : epistemic;
  }

  /// What conformal intervals are in proportion to. It is the same for rows that have no variance.
  at::Tensor spread(const SetArrays& set, Range rows) const {
    return total_variance(set, rows).sqrt().clamp_min(1e-12);
  }

  Json store_intervals(const SetArrays& main, const at::Tensor& bounds) const {
    double width = 0;
    double n_inside = 0;
    for (const char* name : {"conformal_lower", "conformal_upper"}) {
      main.store.create(name, main["mean"].shape(), dtype_);
    }
    for_each_chunk(main["mean"], [&](Range rows) {
      const at::Tensor mean = main.read("mean", rows);
      const at::Tensor reach = spread(main, rows) * bounds;
      main.store.write("conformal_lower", rows.begin, mean - reach);
      main.store.write("conformal_upper", rows.begin, mean + reach);
      width += 2 * reach.sum().item<double>();
      if (!main.has("labels")) return;
      n_inside += ((main.read("labels", rows) - mean).abs() <= reach).sum().item<double>();
    });
    const auto n_values = static_cast<double>(c10::multiply_integers(main["mean"].shape()));
    Json result = {{"level", settings_.coverage}, {"mean_width", width / n_values}};
    if (main.has("labels")) result["coverage"] = n_inside / n_values;
    return result;
  }

  TaskSettings settings_;
  bool predicts_noise_;
  Shape shape_;
  at::ScalarType dtype_;
  bool has_padding_;
};

}  // namespace

std::unique_ptr<Task> make_regression(const TaskSettings& settings, const Analysis& model) {
  return std::make_unique<Regression>(settings, model);
}

}  // namespace dropcast
