// Classification and segmentation: a distribution over classes for each unit of a row.

#include "data/dataset.h"
#include "support/errors.h"
#include "tasks/class_calibration.h"
#include "tasks/class_scores.h"
#include "tasks/entities.h"
#include "tasks/kinds.h"
#include "tasks/overlap.h"

namespace dropcast {
namespace {

/// A prediction may still flip if its lead is within this many standard errors.
constexpr double kFlipErrors = 1.96;

class Categorical final : public Task {
 public:
  Categorical(TaskSettings settings, const Analysis& model, bool is_segmentation)
      : settings_(std::move(settings)),
        classes_(settings_, model, is_segmentation),
        n_stored_(c10::multiply_integers(classes_.stored_shape())),
        is_segmentation_(is_segmentation),
        has_padding_(model.tokens.padding.has_value()) {
    if (is_tagging() && (classes_.unit_shape.size() != 1 || classes_.is_multi_label)) {
      refuse(
          "--task tagging takes one class for each token, [rows, tokens, classes], and a row of "
          "the model's output has the shape {}",
          shape_text(classes_.output_shape));
    }
    if (classes_.is_multi_label || !model.tokens.may_be_chance) model.tokens.require_certain();
  }

  bool ignores_padding() const override { return has_padding_; }

  std::optional<double> blank_output() const override {
    const double even = 1 / static_cast<double>(classes_.n_classes);
    return classes_.kind == OutputKind::kProbabilities ? even : std::log(even);
  }

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const override {
    return classes_.check_labels(labels, row_ids);
  }

  // The probabilities, each unit's entropy, then except for pixels each class's vote.
  Features features(const Tensors& outputs, const at::Tensor& /*labels*/) const override {
    if (const auto layout = softmax_layout()) {
      if (const at::Tensor all = softmax_features(outputs[0], *layout); all.defined())
        return {all, {}};
    }
    const at::Tensor stored = classes_.to_stored(outputs[0]);
    const at::Tensor p = classes_.classes_last(stored);
    Tensors parts{stored, entropy_terms(p).sum(-1)};
    if (!is_segmentation_) parts.push_back(at::zeros_like(p).scatter_(-1, p.argmax(-1, true), 1));
    for (at::Tensor& part : parts) part = part.reshape({p.size(0), p.size(1), -1});
    return {at::cat(parts, 2), {}};
  }

  Moments moments(const Tensors& outputs, const at::Tensor& labels) const override {
    const auto layout = softmax_layout();
    return layout ? Moments::of_softmax(outputs[0], *layout) : Task::moments(outputs, labels);
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    return {{"samples", classes_.stored_shape()}};
  }

  bool judges_probabilities() const override { return true; }
  bool has_one_label() const override { return classes_.unit_shape.empty(); }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    const int64_t n_rows = batch.row_ids.size(0);
    const auto stored = [&](const at::Tensor& all) {
      return all.narrow(1, 0, n_stored_).reshape(with_rows(n_rows, classes_.stored_shape()));
    };
    const at::Tensor mean = stored(estimate.mean).to(at::kFloat);
    const at::Tensor p = classes_.classes_last(mean);
    check_probabilities(p, batch.row_ids);
    const at::Tensor entropy = at::special_entr(p.to(at::kDouble).clamp_min_(0)).sum(-1);
    const at::Tensor expected =
        estimate.mean.narrow(1, n_stored_, classes_.n_units()).reshape(entropy.sizes());
    const at::Tensor information = (entropy - expected).clamp_min_(0).mul_(spreads(estimate));
    // A GPU's topk takes a block of threads for each unit.
    const auto [top, best] = p.max(-1, true);
    const auto [next, second] = p.scatter(-1, best, -INFINITY).max(-1, true);
    const at::Tensor top_classes = at::cat({best, second}, -1);
    const at::Tensor margin = (top - next).squeeze(-1);
    Arrays arrays{{"mean", mean},
                  {"variance", stored(estimate.variance).to(at::kFloat)},
                  {"prediction", best.squeeze(-1).to(is_segmentation_ ? at::kInt : at::kLong)},
                  {"entropy", entropy.to(at::kFloat)},
                  {"expected_entropy", (entropy - information).to(at::kFloat)},
                  {"mutual_information", information.to(at::kFloat)},
                  {"margin", margin}};
    const at::Tensor error = stored(estimate.error);
    const at::Tensor margin_error =
        classes_.is_multi_label ? 2 * error
                                : classes_.classes_last(error).gather(-1, top_classes).sum(-1);
    arrays.push_back({"may_flip", margin < kFlipErrors * margin_error});
    if (is_segmentation_) return arrays;
    const at::Tensor votes =
        estimate.mean.slice(1, n_stored_ + classes_.n_units()).reshape(p.sizes());
    arrays.push_back({"variation_ratio", (1 - votes.amax(-1)).to(at::kFloat)});
    return arrays;
  }

  at::Tensor ignorance() const override {
    return at::cat({at::full({n_stored_}, 1.0 / static_cast<double>(classes_.n_classes)),
                    at::full({classes_.n_units()}, std::log(classes_.n_classes))});
  }

  std::vector<std::string> scored_arrays() const override { return {"mean"}; }

  std::vector<std::string> arrays_read(bool is_scored) const override {
    if (is_tagging())
      return {"may_flip", "padding", "mean", "prediction", "entropy", "mutual_information"};
    if (is_scored) return {"may_flip", "padding", "mean"};
    return {"may_flip", "padding"};
  }

  std::string word_table() const override { return is_tagging() ? "words.csv" : ""; }

  Columns token_columns(const SetArrays& set, Range rows) const override {
    Columns columns{{"prediction", set.read("prediction", rows), 0, true}};
    if (set.has("labels")) columns.push_back({"label", set.read("labels", rows), 0, true});
    columns.push_back({"confidence", set.read("mean", rows).amax(-1), -1});
    for (const char* name : {"entropy", "mutual_information"})
      columns.push_back({name, set.read(name, rows), 1});
    return columns;
  }

  std::vector<std::string> calibrated_arrays() const override {
    if (classes_.unit_shape.empty()) return {"calibrated_mean", "conformal_sets"};
    return {"calibrated_mean"};
  }

  Columns columns(const SetArrays& set, Range rows) const override {
    Columns columns;
    const at::Tensor p = classes_.classes_last(set.read("mean", rows));
    if (classes_.unit_shape.empty()) {
      columns.push_back({"prediction", set.read("prediction", rows), 0, true});
      if (set.has("labels")) columns.push_back({"label", set.read("labels", rows), 0, true});
    } else if (classes_.is_multi_label && !is_segmentation_) {
      add_value_columns(columns, "probability", p.select(-1, 1));
    }
    columns.push_back({"confidence", set.row_means(p.amax(-1), rows), -1});
    for (const std::string name :
         {"entropy", "expected_entropy", "mutual_information", "variation_ratio", "margin"}) {
      if (set.has(name)) {
        columns.push_back(
            {name, set.row_means(set.read(name, rows), rows), name == "margin" ? -1 : 1});
      }
    }
    return columns;
  }

  std::vector<std::string> scores() const override {
    std::vector<std::string> names = {"entropy", "expected_entropy", "mutual_information", "margin",
                                      "confidence"};
    if (!is_segmentation_) names.emplace_back("variation_ratio");
    return names;
  }

  Json score(const SetArrays& set, const Source& labels) const override {
    ClassScores scores(classes_.n_classes, is_segmentation_ ? 1 : settings_.top_k,
                       !is_segmentation_);
    classes_.for_each_labelled(set["mean"], labels,
                               [&](const auto& p, const auto& truth) { scores.add(p, truth); });
    Json result = scores.result();
    if (result["metrics"].empty()) return result;  // All labels are ignored.
    if (classes_.is_multi_label) {
      score_label_sets(set["mean"], labels, result["metrics"]);
    } else if (is_segmentation_) {
      scores.add_overlap(result["metrics"]);
    }
    if (is_tagging())
      score_entities(set["mean"], labels, read_class_names(settings_), result["metrics"]);
    if (is_segmentation_) score_rows_as_cases(set["mean"], labels).add_to(result);
    return result;
  }

  Json score_samples(const at::Tensor& samples, const at::Tensor& labels) const override {
    ClassScores scores(classes_.n_classes, 1, false);
    classes_.for_each_labelled(
        *wrap_tensor(samples.mean(0).view(with_rows(-1, classes_.stored_shape()))),
        *wrap_tensor(labels), std::bind_front(&ClassScores::add, &scores));
    return scores.result()["metrics"];
  }

  at::Tensor row_errors(const SetArrays& set, Range rows) const override {
    const at::Tensor labels = set.read("labels", rows).view({rows.size(), -1});
    const at::Tensor guesses =
        classes_.classes_last(set.read("mean", rows)).argmax(-1).view(labels.sizes());
    return ((guesses != labels) & (labels >= 0)).sum(1) / (labels >= 0).sum(1);
  }

  void conclude(const SetArrays& main, Json& summary) const override {
    static constexpr std::array kKinds = {"logits", "probabilities", "log-probabilities"};
    summary["output_kind"] = kKinds.at(static_cast<size_t>(classes_.kind));
    summary["multi_label"] = classes_.is_multi_label;
    double n_open = 0;
    double n_units = 0;
    for_each_chunk(main["may_flip"], [&](Range rows) {
      const at::Tensor flags = main.read("may_flip", rows);
      const double share =
          main.has("padding") ? 1 - main.read("padding", rows).mean(at::kDouble).item<double>() : 1;
      n_open += flags.sum().item<double>();
      n_units += std::round(share * static_cast<double>(flags.numel()));
    });
    summary["convergence"]["share_may_flip"] = n_open / n_units;
    if (!main.with_prefix(kCalibrationPrefix).has("labels")) return;
    Json& calibration = summary["calibration"];
    calibration["temperature"] = scale_temperature(classes_, main);
    if (main.has("labels")) {
      calibration["metrics"] = score(main.with_prefix("calibrated_"), main["labels"])["metrics"];
    }
    // The units of one row are not exchangeable, so the guarantee would not hold for them.
    if (classes_.unit_shape.empty()) {
      calibration["conformal"] = make_conformal_sets(classes_, main, settings_.coverage);
    }
  }

 private:
  std::optional<ClassLayout> softmax_layout() const {
    if (classes_.kind != OutputKind::kLogits || classes_.is_binary) return std::nullopt;
    return ClassLayout{classes_.n_units(), classes_.n_classes, is_segmentation_, !is_segmentation_};
  }

  bool is_tagging() const { return settings_.name == "tagging"; }

  /// Whether any of a unit's probabilities differs between samples. Where none does, the mutual
  /// information is 0, and not the rounding error of a difference.
  at::Tensor spreads(const Estimate& estimate) const {
    const at::Tensor variance =
        estimate.variance.narrow(1, 0, n_stored_).reshape(with_rows(-1, classes_.stored_shape()));
    return (classes_.is_multi_label ? variance : variance.amax(classes_.stored_axis())) > 0;
  }

  void check_probabilities(const at::Tensor& p, const at::Tensor& row_ids) const {
    if (classes_.kind == OutputKind::kLogits) return;
    const int64_t bad = first_flagged_row((p.amin(-1) < -1e-3) | ((p.sum(-1) - 1).abs() > 0.02));
    if (bad < 0) return;
    refuse(
        "the model's output was taken for {}probabilities, but those of row {} are negative or "
        "don't sum to 1 over the classes. Check the softmax's axis, --output-kind and "
        "--multi-label",
        classes_.kind == OutputKind::kProbabilities ? "" : "log-", row_ids[bad].item<int64_t>());
  }

  OverlapScores score_rows_as_cases(const Source& mean, const Source& labels) const {
    const Pixels pixels(classes_);
    const int64_t n_at_once = ceil_div(kValuesAtOnce, pixels.n_probabilities());
    OverlapScores scores;
    for (int64_t row = 0; row < mean.n_rows(); ++row) {
      const Tensors pieces = mean.read({row, row + 1})[0].flatten(1).split(n_at_once, 1);
      const Tensors truths =
          labels.read({row, row + 1}).view({pixels.n_maps(), -1}).split(n_at_once, 1);
      Overlap overlap(pixels);
      for (size_t i = 0; i < pieces.size(); ++i)
        overlap.add(pixels.prediction(pieces[i]), pixels.entropy(pieces[i]), truths[i]);
      scores.add(overlap.record());
    }
    return scores;
  }

  /// Each label counts as a class of its own, present where its probability is above one half.
  void score_label_sets(const Source& mean, const Source& labels, Json& metrics) const {
    at::Tensor common = at::zeros({1}, at::kDouble);
    at::Tensor both = common;
    double n_exact = 0;
    double n_labelled = 0;
    for_each_chunk(mean, [&](Range rows) {
      const auto by_label = [&](const at::Tensor& flags) {
        return flags.movedim(is_segmentation_ ? 1 : -1, 0).flatten(1).sum(1);
      };
      const at::Tensor truth = labels.read(rows);
      const at::Tensor predicted = (mean.read(rows) > 0.5) & (truth >= 0);
      common = common + by_label(predicted & (truth == 1));
      both = both + by_label(predicted) + by_label(truth == 1);
      const at::Tensor is_labelled = (truth >= 0).flatten(1).any(1);
      const at::Tensor is_exact = (predicted == (truth == 1)).flatten(1).all(1);
      n_exact += (is_exact & is_labelled).sum().item<double>();
      n_labelled += is_labelled.sum().item<double>();
    });
    metrics[is_segmentation_ ? "dice" : "f1_macro"] = (2 * common / both).nanmean().item<double>();
    if (is_segmentation_) {
      metrics["miou"] = (common / (both - common)).nanmean().item<double>();
      return;
    }
    metrics["f1_micro"] = (2 * common.sum() / both.sum()).item<double>();
    metrics["subset_accuracy"] = n_exact / n_labelled;
  }

  TaskSettings settings_;
  Classes classes_;
  int64_t n_stored_;
  bool is_segmentation_;
  bool has_padding_;
};

}  // namespace

std::unique_ptr<Task> make_classification(const TaskSettings& settings, const Analysis& model) {
  return std::make_unique<Categorical>(settings, model, false);
}

std::unique_ptr<Task> make_tagging(const TaskSettings& settings, const Analysis& model) {
  return make_classification(settings, model);
}

std::unique_ptr<Task> make_segmentation(const TaskSettings& settings, const Analysis& model) {
  return std::make_unique<Categorical>(settings, model, true);
}

}  // namespace dropcast
