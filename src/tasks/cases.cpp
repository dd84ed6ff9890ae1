// A segmentation of cases. To the sampler a row is a window, whose output is saved as it is. What
// is stored has a row for each case.

#include "support/errors.h"
#include "tasks/class_scores.h"
#include "tasks/kinds.h"
#include "tasks/overlap.h"
#include "tasks/scoring.h"

namespace dropcast {
namespace {

class Cases final : public Task {
 public:
  Cases(const Settings& settings, const Analysis& model)
      : pixels_(Classes(settings.task, model, true)),
        output_shape_(model.outputs[0].row_shape),
        has_one_sample_(settings.samples == 1 && settings.more_models.empty()) {}

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const override {
    return pixels_.check_labels(labels, row_ids.item<int64_t>());
  }

  Features features(const Tensors& outputs, const at::Tensor& /*labels*/) const override {
    return keep_output(outputs[0]);
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    return {{"samples", output_shape_}};
  }

  Arrays finish(const Estimate& /*estimate*/, const Batch& /*batch*/) const override {
    fail("a window has no statistics of its own");
  }

  Columns columns(const SetArrays& set, Range rows) const override {
    Columns columns;
    if (set.has("dice"))
      columns.push_back(
          {"foreground_dice", set.read(kCaseOverlap, rows).select(1, 0).to(at::kFloat)});
    columns.push_back(
        {"sample_overlap", set.read("sample_overlap", rows).nanmean(1).nan_to_num(1), -1});
    for (const std::string name : {"entropy", "mutual_information"})
      columns.push_back({name, set.read("mean_" + name, rows), 1});
    Arrays arrays;
    for (const char* name : {"dice", "volume_ml", "volume_pixels", "volume_lower", "volume_upper",
                             "volume_variation", "sample_overlap"}) {
      if (set.has(name)) arrays.push_back({name, set.read(name, rows)});
    }
    for (int64_t i = 0; i < pixels_.n_structures(); ++i) {
      for (const auto& [name, values] : arrays)
        columns.push_back({fmt::format("{}_{}", name, pixels_.is_multi_label() ? i : i + 1),
                           values.select(1, i)});
    }
    return columns;
  }

  std::vector<std::string> scores() const override {
    if (has_one_sample_) return {"entropy", "mutual_information", "sample_overlap"};
    return {"sample_overlap", "entropy", "mutual_information"};
  }

  std::vector<std::string> arrays_read(bool /*is_scored*/) const override {
    return {kCaseTotals, kCaseOverlap};
  }
  Json score(const SetArrays& set, const Source& /*labels*/) const override {
    return score_cases(set);
  }

  at::Tensor row_errors(const SetArrays& set, Range rows) const override {
    return 1 - set.read(kCaseOverlap, rows).select(1, 0);
  }

  void conclude(const SetArrays& main, Json& summary) const override {
    summary["multi_label"] = pixels_.is_multi_label();
    if (main.has(kCaseTotals)) summary.update(score_cases(main));
    if (const SetArrays plain = main.with_prefix(kPlainPrefix); plain.has(kCaseTotals))
      add_plain_scores(score_cases(plain), summary);
  }

 private:
  Json score_cases(const SetArrays& set) const {
    ClassScores scores(pixels_.n_classes(), 1, false);
    OverlapScores overlap;
    for (int64_t row = 0; row < set[kCaseTotals].n_rows(); ++row) {
      scores.add_totals(set.read(kCaseTotals, {row, row + 1}));
      overlap.add(set.read(kCaseOverlap, {row, row + 1})[0]);
    }
    Json result = scores.result();
    if (!pixels_.is_multi_label()) scores.add_overlap(result["metrics"]);
    overlap.add_to(result);
    return result;
  }

  Pixels pixels_;
  Shape output_shape_;
  bool has_one_sample_;
};

}  // namespace

std::unique_ptr<Task> make_cases(const Settings& settings, const Analysis& model) {
  return std::make_unique<Cases>(settings, model);
}

}  // namespace dropcast
