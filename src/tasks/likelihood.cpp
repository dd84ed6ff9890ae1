// How likely a language model finds given targets. The sampler only keeps what the model's head
// takes, and the features are those of `score_tokens`.

#include "sampler/token_scores.h"
#include "support/errors.h"
#include "tasks/kinds.h"
#include "tasks/output_kind.h"

namespace dropcast {
namespace {

double correlation(const at::Tensor& first, const at::Tensor& second) {
  const at::Tensor x = first - first.mean();
  const at::Tensor y = second - second.mean();
  return (x.dot(y) / (x.norm() * y.norm())).item<double>();
}

/// Equal values share the mean of their ranks.
at::Tensor mean_ranks(const at::Tensor& values) {
  const at::Tensor sorted = std::get<0>(values.sort());
  return (at::searchsorted(sorted, values) +
          at::searchsorted(sorted, values, false, /*right=*/true))
      .to(at::kDouble);
}

class Likelihood final : public Task {
 public:
  explicit Likelihood(const Analysis& model) {
    // Stored results come without their model.
    if (model.graph.outputs.empty()) return;
    const Shape& shape = only_output(model, "likelihood").row_shape;
    if (shape.size() != 2) {
      refuse(
          "--task likelihood takes [rows, tokens, vocabulary], and a row of the model's output has "
          "{} axes",
          shape.size());
    }
    const OutputKind kind =
        model.head.is_cut() ? OutputKind::kLogits : read_output_kind(model.graph).kind;
    if (kind != OutputKind::kLogits && kind != OutputKind::kLogProbabilities)
      refuse("--task likelihood needs logits or log-probabilities. Return those");
    n_tokens_ = shape[0];
    n_words_ = model.head.n_outputs(shape[1]);
  }

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& row_ids) const override {
    return finite_labels(labels, {}, row_ids);
  }

  void check_targets(const at::Tensor& targets, int64_t first_row) const override {
    if (targets.sizes().slice(1) != Shape{n_tokens_}) {
      refuse("a row of the targets has the shape {}, and the model predicts {} tokens",
             shape_text(targets.sizes().slice(1)), n_tokens_);
    }
    const at::Tensor ids = targets.to(at::kLong);
    if (const int64_t bad = first_flagged_row(ids >= n_words_); bad >= 0)
      refuse("row {} of the targets has {}, and the vocabulary has {} tokens", first_row + bad,
             ids[bad].max().item<int64_t>(), n_words_);
    if (const int64_t bad = first_flagged_row((ids < 0).all(1)); bad >= 0)
      refuse("row {} of the targets has no token", first_row + bad);
  }

  Features features(const Tensors& outputs, const at::Tensor& /*labels*/) const override {
    return keep_output(outputs[0]);
  }

  std::vector<std::pair<std::string, Shape>> samples() const override { return {{"samples", {}}}; }
  int64_t n_words() const override { return n_words_; }
  bool ignores_padding() const override { return true; }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    const auto tokens = [&](const at::Tensor& all, int64_t feature) {
      return all.narrow(1, 1 + feature * n_tokens_, n_tokens_);
    };
    const at::Tensor entropy = tokens(estimate.mean, kTokenEntropyOfMean);
    // Where the samples agree, a difference is only rounding.
    const at::Tensor spreads = (tokens(estimate.variance, kTokenLogProbability) +
                                tokens(estimate.variance, kTokenOwnEntropy)) > 0;
    const at::Tensor information =
        (entropy - tokens(estimate.mean, kTokenOwnEntropy)).clamp_min(0) * spreads;
    return {{"mean", estimate.mean.select(1, 0).to(at::kFloat)},
            {"variance", estimate.variance.select(1, 0).to(at::kFloat)},
            {"token_log_probability", tokens(estimate.mean, kTokenLogProbability).to(at::kFloat)},
            {"token_entropy", entropy.to(at::kFloat)},
            {"token_mutual_information", information.to(at::kFloat)},
            {"padding",
             at::arange(n_tokens_, batch.targets.options()) >= (batch.targets >= 0).sum(1, true)}};
  }

  std::vector<std::string> scored_arrays() const override { return {"mean"}; }
  std::vector<std::string> arrays_read(bool /*is_scored*/) const override {
    return {
        "mean",   "variance", "token_log_probability", "token_entropy", "token_mutual_information",
        "padding"};
  }

  Columns columns(const SetArrays& set, Range rows) const override {
    Columns columns{{"mean", set.read("mean", rows), -1}};
    if (set.has("labels")) columns.push_back({"label", set.read("labels", rows)});
    // The plain pass has only the mean, and a finished run only the arrays that it has kept.
    if (set.has("variance")) columns.push_back({"variance", set.read("variance", rows), 1});
    if (!set.has("padding")) return columns;
    for (const std::string name : {"entropy", "mutual_information"}) {
      if (set.has("token_" + name))
        columns.push_back({name, set.row_means(set.read("token_" + name, rows), rows), 1});
    }
    columns.push_back({"n_tokens", (~set.read("padding", rows)).sum(1)});
    return columns;
  }

  std::string word_table() const override { return "tokens.csv"; }

  Columns token_columns(const SetArrays& set, Range rows) const override {
    return {{"log_probability", set.read("token_log_probability", rows), -1},
            {"entropy", set.read("token_entropy", rows), 1},
            {"mutual_information", set.read("token_mutual_information", rows), 1}};
  }

  std::vector<std::string> scores() const override {
    return {"mean", "variance", "entropy", "mutual_information"};
  }

  Json score(const SetArrays& set, const Source& labels) const override {
    const at::Tensor quality = labels.read({0, labels.n_rows()});
    const auto pieces = [&] {
      std::vector<Columns> all;
      for_each_chunk(set[set.has("padding") ? "padding" : "mean"],
                     [&](Range rows) { all.push_back(columns(set, rows)); });
      return all;
    }();
    Json result = {{"metrics", Json::object()}};
    for (size_t i = 0; i < pieces[0].size(); ++i) {
      if (pieces[0][i].direction == 0) continue;
      const at::Tensor values = at::cat(collect(pieces, [&](const Columns& piece) {
                                  return piece[i].values;
                                })).to(at::kDouble);
      const std::string prefix = i == 0 ? "" : pieces[0][i].name + "_";
      result["metrics"][prefix + "pearson"] = correlation(values, quality);
      result["metrics"][prefix + "spearman"] = correlation(mean_ranks(values), mean_ranks(quality));
    }
    return result;
  }

  Json score_samples(const at::Tensor& samples, const at::Tensor& labels) const override {
    ArrayStore held;
    held.hold("mean", samples.mean(0).flatten());
    return score({held, ""}, *wrap_tensor(labels))["metrics"];
  }

  at::Tensor row_errors(const SetArrays& set, Range rows) const override {
    return -set.read("labels", rows);
  }

  void conclude(const SetArrays& /*main*/, Json& summary) const override {
    summary["vocabulary"] = n_words_;
  }

 private:
  int64_t n_tokens_ = 0;
  int64_t n_words_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_likelihood(const TaskSettings& /*settings*/, const Analysis& model) {
  return std::make_unique<Likelihood>(model);
}

}  // namespace dropcast
