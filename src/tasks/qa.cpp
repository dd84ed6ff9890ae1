// Extractive question answering. A row is one window of a question's context, and its labels are
// its tokens' offsets: where each starts and ends in the context, or -1 outside it. The token that
// stands for "no answer" has -2.

#include "support/errors.h"
#include "tasks/answers.h"
#include "tasks/kinds.h"

namespace dropcast {
namespace {

constexpr int64_t kMostAnswerTokens = 30;
constexpr double kImpossible = -std::numeric_limits<double>::infinity();

/// From the logs of start and end probabilities, [..., 2, tokens], to those of the spans,
/// [..., tokens * kMostAnswerTokens], by start and then by length.
at::Tensor span_logs(const at::Tensor& logs) {
  const at::Tensor ends =
      at::constant_pad_nd(logs.select(-2, 1), {0, kMostAnswerTokens - 1}, kImpossible);
  return (logs.select(-2, 0).unsqueeze(-1) + ends.unfold(-1, kMostAnswerTokens, 1)).flatten(-2);
}

class QuestionAnswering final : public Task {
 public:
  QuestionAnswering(const TaskSettings& settings, const Analysis& model)
      : questions_(settings.questions) {
    const auto& outputs = model.outputs;
    if (outputs.size() < 2 || outputs[0].row_shape.size() != 1 ||
        outputs[0].row_shape != outputs[1].row_shape) {
      refuse(
          "--task qa needs a model whose first two outputs are the start and end logits of each "
          "token");
    }
    n_tokens_ = outputs[0].row_shape[0];
  }

  void check_rows(int64_t n_rows) const override {
    if (n_rows == questions_.questions.back().windows.end) return;
    refuse("the questions have {} windows, but the input has {} rows",
           questions_.questions.back().windows.end, n_rows);
  }

  at::Tensor check_labels(const at::Tensor& labels, const at::Tensor& /*row_ids*/) const override {
    return reshape_labels(labels, {n_tokens_, 2}).to(at::kInt);
  }

  // The start and end distributions, the log of their normalisers, then a vote for one span or
  // none.
  Features features(const Tensors& outputs, const at::Tensor& labels) const override {
    const at::Tensor starts = labels.select(2, 0).view({-1, 1, 1, n_tokens_});
    // A window without context would otherwise have no distribution at all.
    const at::Tensor is_out = (starts == -1) & (starts != -1).any(3, true);
    const at::Tensor logits =
        at::stack({outputs[0], outputs[1]}, 2).to(at::kFloat).masked_fill_(is_out, kImpossible);
    const at::Tensor spans = span_logs(logits.masked_fill(starts < 0, kImpossible));
    at::Tensor null = logits.masked_fill(starts != -2, kImpossible).sum(2).amax(2, true);
    if (!questions_.allows_no_answer) null.fill_(kImpossible);
    const at::Tensor choices = at::cat({spans, null}, 2);
    return {at::cat({logits.softmax(3).flatten(2), logits.logsumexp(3).sum(2, true),
                     at::zeros_like(choices).scatter_(2, choices.argmax(2, true), 1)},
                    2)};
  }

  std::vector<std::pair<std::string, Shape>> samples() const override {
    return {{"samples", {2, n_tokens_}}};
  }
  bool judges_probabilities() const override { return true; }
  bool has_independent_rows() const override { return false; }
  bool ignores_padding() const override { return true; }

  Arrays finish(const Estimate& estimate, const Batch& batch) const override {
    const auto distributions = [&](const at::Tensor& all) {
      return all.narrow(1, 0, 2 * n_tokens_).unflatten(1, {2, n_tokens_});
    };
    const at::Tensor starts = batch.labels.select(2, 0).unsqueeze(1);
    const at::Tensor logs = distributions(estimate.mean).clamp_min(1e-300).log();
    // With the normalisers back in, one pass gives the sum of logits by which windows are compared.
    const at::Tensor normaliser = estimate.mean.narrow(1, 2 * n_tokens_, 1);
    const at::Tensor votes = estimate.mean.slice(1, 2 * n_tokens_ + 1);
    const auto [best_log, best] = span_logs(logs.masked_fill(starts < 0, kImpossible)).max(1, true);
    const at::Tensor null_log = logs.masked_fill(starts != -2, kImpossible).sum(1).amax(1, true);
    const at::Tensor first = best.div(kMostAnswerTokens, "floor");
    const at::Tensor last = (first + best % kMostAnswerTokens).clamp_max(n_tokens_ - 1);
    const at::Tensor span = at::cat(
        {batch.labels.select(2, 0).gather(1, first), batch.labels.select(2, 1).gather(1, last)}, 1);
    const at::Tensor scores = at::cat({best_log + normaliser, best_log.exp(), votes.gather(1, best),
                                       null_log + normaliser, null_log.exp(), votes.slice(1, -1)},
                                      1);
    return {{"mean", distributions(estimate.mean).to(at::kFloat)},
            {"variance", distributions(estimate.variance).to(at::kFloat)},
            {"span", span.masked_fill(best_log.isinf(), -1)},
            {"window_scores", scores.to(at::kFloat)}};
  }

  std::vector<std::string> scored_arrays() const override {
    const auto has_truths = [](const auto& question) { return question.truths.has_value(); };
    if (std::ranges::none_of(questions_.questions, has_truths)) return {};
    return arrays_read(true);
  }
  std::vector<std::string> arrays_read(bool /*is_scored*/) const override {
    return {"span", "window_scores"};
  }
  std::vector<std::string> other_files() const override { return {"predictions.json"}; }

  Columns columns(const SetArrays& set, Range rows) const override {
    return {{"confidence", set.read("window_scores", rows).select(1, kConfidence), -1}};
  }

  std::vector<std::string> scores() const override { return {"confidence"}; }
  Json score(const SetArrays& set, const Source& /*labels*/) const override {
    return score_answers(questions_, set);
  }
  void conclude(const SetArrays& main, Json& summary) const override {
    answer_questions(questions_, main, summary);
  }

 private:
  Questions questions_;
  int64_t n_tokens_ = 0;
};

}  // namespace

std::unique_ptr<Task> make_qa(const TaskSettings& settings, const Analysis& model) {
  return std::make_unique<QuestionAnswering>(settings, model);
}

}  // namespace dropcast
