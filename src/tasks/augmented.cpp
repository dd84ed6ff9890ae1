// A task on augmented inputs: it counts a pixel only in the samples that saw it, and can save the
// inputs beside the samples.

#include "sites/preprocess.h"
#include "tasks/kinds.h"

namespace dropcast {
namespace {

class Augmented final : public Task {
 public:
  Augmented(std::unique_ptr<Task> inner, const Analysis& model, bool saves_samples)
      : inner_(std::move(inner)),
        n_outputs_(std::ssize(model.outputs)),
        saves_samples_(saves_samples) {
    for (const ModelOutput& output : model.added_outputs) {
      (output.name == kSeenOutput ? seen_shape_ : input_shape_) = output.row_shape;
    }
  }

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const override {
    return inner_->check_labels(labels, row_ids);
  }
  std::vector<std::string> scored_arrays() const override { return inner_->scored_arrays(); }
  std::vector<std::string> arrays_read(bool is_scored) const override {
    return inner_->arrays_read(is_scored);
  }
  std::vector<std::string> calibrated_arrays() const override {
    return inner_->calibrated_arrays();
  }
  std::vector<std::string> other_files() const override { return inner_->other_files(); }
  Columns columns(const SetArrays& set, Range rows) const override {
    return inner_->columns(set, rows);
  }
  std::vector<std::string> scores() const override { return inner_->scores(); }
  Json score(const SetArrays& set, const Source& labels) const override {
    return inner_->score(set, labels);
  }
  void conclude(const SetArrays& main, Json& summary) const override {
    inner_->conclude(main, summary);
  }
  at::Tensor row_errors(const SetArrays& set, Range rows) const override {
    return inner_->row_errors(set, rows);
  }
  int64_t n_judged() const override { return inner_->n_judged(); }
  int64_t n_of_first_output() const override { return inner_->n_of_first_output(); }
  bool judges_probabilities() const override { return inner_->judges_probabilities(); }
  bool has_one_label() const override { return inner_->has_one_label(); }

  // Each feature of a pixel times whether it was seen, then whether it was.
  Features features(const Tensors& outputs, const at::Tensor& labels) const override {
    Features features = inner_->features({outputs.begin(), outputs.begin() + n_outputs_}, labels);
    if (!seen_shape_.empty()) {
      const at::Tensor seen = outputs[n_outputs_].flatten(2).unsqueeze(2).to(at::kFloat);
      features.values =
          at::cat({features.values.unflatten(2, {-1, seen.size(3)}) * seen, seen}, 2).flatten(2);
    }
    if (input_shape_.empty()) return features;
    features.saved = outputs.back().flatten(2).to(features.values.scalar_type());
    if (saves_samples_)
      features.saved =
          at::cat({features.values.narrow(2, 0, count_saved(*inner_)), features.saved}, 2);
    return features;
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    auto arrays = inner_->samples();
    if (!saves_samples_) arrays.clear();
    if (!input_shape_.empty()) arrays.emplace_back("augmented", input_shape_);
    return arrays;
  }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    if (seen_shape_.empty()) return inner_->finish(estimate, batch);
    const auto by_pixel = [&](const at::Tensor& all) {
      return all.unflatten(1, {-1, c10::multiply_integers(seen_shape_)});
    };
    const at::Tensor n_all = estimate.n_samples.view({-1, 1, 1});
    const at::Tensor n_seen = (by_pixel(estimate.mean).slice(1, -1) * n_all).round();
    const at::Tensor sum = by_pixel(estimate.mean).slice(1, 0, -1) * n_all;
    const at::Tensor squares =
        by_pixel(estimate.variance).slice(1, 0, -1) * (n_all - 1) + sum.square() / n_all;
    const at::Tensor n = n_seen.clamp_min(1);
    const at::Tensor variance =
        ((squares - sum.square() / n) / (n - 1).clamp_min(1)).clamp_min(0) * (n_seen > 1);
    // A pixel that no sample saw has no evidence for any class.
    const at::Tensor mean = at::where(n_seen > 0, sum / n,
                                      by_pixel(inner_->ignorance().unsqueeze(0)).to(sum.options()));
    const at::Tensor error =
        at::maximum((variance / n).sqrt(),
                    by_pixel(estimate.error).slice(1, 0, -1) * (n_seen == n_all))
            .flatten(1);
    Arrays arrays = inner_->finish(
        {mean.flatten(1), variance.flatten(1), error, estimate.n_samples, {}}, batch);
    arrays.push_back({"standard_error", error.narrow(1, 0, n_judged()).amax(1).to(at::kFloat)});
    arrays.push_back(
        {"n_seen",
         n_seen.reshape(with_rows(-1, at::IntArrayRef(seen_shape_).slice(1))).to(at::kInt)});
    return arrays;
  }

 private:
  std::unique_ptr<Task> inner_;
  int64_t n_outputs_;
  bool saves_samples_;
  Shape seen_shape_;
  Shape input_shape_;
};

}  // namespace

std::unique_ptr<Task> make_augmented(std::unique_ptr<Task> inner, const Analysis& model,
                                     bool saves_samples) {
  return std::make_unique<Augmented>(std::move(inner), model, saves_samples);
}

}  // namespace dropcast
