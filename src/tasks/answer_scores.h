#pragma once

#include <string>
#include <vector>

namespace dropcast {

/// An answer's scores against the best of the true ones, from 0 to 1.
struct AnswerScores {
  double exact_match = 0;  ///< As SQuAD's official script has it.
  double f1 = 0;
  double klue_exact_match = 0;  ///< As KLUE-MRC's has it, on characters.
  double rouge_w = 0;
};

/// The texts are UTF-8. An empty `truths` means that the question has no answer.
AnswerScores score_answer(const std::string& answer, const std::vector<std::string>& truths);

/// The code points from `begin` to `end`.
std::string slice_text(const std::string& text, size_t begin, size_t end);

}  // namespace dropcast
