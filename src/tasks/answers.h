#pragma once

#include "tasks/task.h"

namespace dropcast {

/// The questions.json of a job that `python -m dropcast.qa` has prepared.
struct Questions {
  struct Question {
    std::string id;
    std::string text;
    size_t context = 0;
    Range windows;  ///< Its rows of the input.
    std::optional<std::vector<std::string>> truths;
  };

  explicit Questions(const std::filesystem::path& path);

  bool allows_no_answer = false;
  std::vector<std::string> contexts;
  std::vector<Question> questions;
};

/// The columns of window_scores.npy: for the best span of a window, and then for "no answer", the
/// score by which windows are compared, the probability, and the share of samples that chose it.
enum WindowScore : uint8_t {
  kScore,
  kConfidence,
  kAgreement,
  kNullScore,
  kNullConfidence,
  kNullAgreement
};

/// The "metrics" and "curves" of the questions that have true answers.
Json score_answers(const Questions& questions, const SetArrays& windows);

/// Writes predictions.json and predictions.csv, and adds the least certain to the summary.
void answer_questions(const Questions& questions, const SetArrays& windows, Json& summary);

}  // namespace dropcast
