#include "tasks/answers.h"

#include "support/csv.h"
#include "support/errors.h"
#include "tasks/answer_scores.h"
#include "tasks/groups.h"

namespace dropcast {
namespace {

struct Answer {
  const Questions::Question* question = nullptr;
  std::string text;
  double confidence = 0;
  double agreement = 0;
  AnswerScores scores;
};

Answer pick_answer(const Questions& all, const Questions::Question& question,
                   const at::Tensor& spans, const at::Tensor& scores) {
  const auto span = spans.accessor<int32_t, 2>();
  const auto score = scores.accessor<float, 2>();
  int64_t best = question.windows.begin;
  int64_t least_null = best;
  for (int64_t window = best; window < question.windows.end; ++window) {
    if (score[window][kScore] > score[best][kScore]) best = window;
    if (score[window][kNullScore] < score[least_null][kNullScore]) least_null = window;
  }
  if (question.windows.empty()) return {&question};
  if (span[best][0] < 0 ||
      (all.allows_no_answer && score[least_null][kNullScore] > score[best][kScore])) {
    return {&question, "", score[least_null][kNullConfidence], score[least_null][kNullAgreement]};
  }
  return {&question, slice_text(all.contexts[question.context], span[best][0], span[best][1]),
          score[best][kConfidence], score[best][kAgreement]};
}

std::vector<Answer> pick_answers(const Questions& questions, const SetArrays& windows) {
  const Range all{0, windows["span"].n_rows()};
  const at::Tensor spans = windows.read("span", all);
  const at::Tensor scores = windows.read("window_scores", all);
  return collect(questions.questions, [&](const auto& question) {
    Answer answer = pick_answer(questions, question, spans, scores);
    if (question.truths) answer.scores = score_answer(answer.text, *question.truths);
    return answer;
  });
}

/// `answers` are labelled, and sorted from the most confident down.
void add_scores(const std::vector<Answer>& answers, Json& summary) {
  constexpr int64_t kCurvePoints = 100;
  const int64_t n = std::ssize(answers);
  AnswerScores sums;
  for (int64_t i = 0; i < n; ++i) {
    for (const auto part : {&AnswerScores::exact_match, &AnswerScores::f1,
                            &AnswerScores::klue_exact_match, &AnswerScores::rouge_w}) {
      sums.*part += 100 * answers[i].scores.*part;
    }
    const auto n_kept = static_cast<double>(i + 1);
    if ((n - 1 - i) % ceil_div(n, kCurvePoints) != 0) continue;
    summary["curves"]["f1_coverage"].push_back({n_kept / static_cast<double>(n), sums.f1 / n_kept});
    summary["metrics"] = {{"exact_match", sums.exact_match / n_kept},
                          {"f1", sums.f1 / n_kept},
                          {"klue_exact_match", sums.klue_exact_match / n_kept},
                          {"rouge_w", sums.rouge_w / n_kept}};
  }
}

void write_answers(const std::vector<Answer>& answers, const std::filesystem::path& folder) {
  nlohmann::json by_id = nlohmann::json::object();
  std::string csv = "id,answer,confidence,agreement,exact_match,f1\n";
  for (const auto& [question, text, confidence, agreement, scores] : answers) {
    by_id[question->id] = text;
    csv += fmt::format(
        "{},{},{:.6g},{:.6g},{}\n", csv_text(question->id), csv_text(text), confidence, agreement,
        question->truths ? fmt::format("{:g},{:.6g}", 100 * scores.exact_match, 100 * scores.f1)
                         : ",");
  }
  write_atomically(folder / "predictions.json", by_id.dump(1) + "\n");
  write_atomically(folder / "predictions.csv", csv);
}

}  // namespace

Questions::Questions(const std::filesystem::path& path) {
  try {
    const auto file = nlohmann::json::parse(File::read(path, "questions").text());
    allows_no_answer = file.at("allows_no_answer");
    contexts = file.at("contexts").get<std::vector<std::string>>();
    int64_t n_windows = 0;
    for (const auto& entry : file.at("questions")) {
      const int64_t first =
          std::exchange(n_windows, n_windows + entry.at("n_windows").get<uint32_t>());
      questions.push_back({entry.at("id"),
                           entry.at("question"),
                           entry.at("context"),
                           {first, n_windows},
                           std::nullopt});
      if (!entry.at("answers").is_null())
        questions.back().truths = entry["answers"].get<std::vector<std::string>>();
      if (questions.back().context >= contexts.size())
        refuse("{} is damaged: a question has no context", path.string());
    }
  } catch (const nlohmann::json::exception&) {
    refuse("{} is not the questions.json that python -m dropcast.qa writes", path.string());
  }
  if (questions.empty()) refuse("{} holds no questions", path.string());
}

Json score_answers(const Questions& questions, const SetArrays& windows) {
  std::vector<Answer> answers = pick_answers(questions, windows);
  std::erase_if(answers, [](const Answer& answer) { return !answer.question->truths; });
  std::ranges::stable_sort(answers, std::greater(), &Answer::confidence);
  Json scores = Json::object();
  add_scores(answers, scores);
  if (answers.size() < 2) return scores;
  for (const auto& [name, part] :
       {std::pair{"exact_match", &AnswerScores::exact_match}, {"f1", &AnswerScores::f1}}) {
    const at::Tensor each = at::tensor(collect(
        answers, [part = part](const Answer& answer) { return 100.0 * answer.scores.*part; }));
    scores["intervals"]["sampled"][name] =
        interval_reach(each.std().item<double>() / std::sqrt(answers.size()), answers.size());
  }
  return scores;
}

void answer_questions(const Questions& questions, const SetArrays& windows, Json& summary) {
  std::vector<Answer> answers = pick_answers(questions, windows);
  write_answers(answers, windows.store.folder());
  std::ranges::stable_sort(answers, std::greater(), &Answer::confidence);
  summary["questions"] = answers.size();
  summary["most_uncertain"] = {{"by", "confidence"}, {"rows", Json::array()}};
  for (auto answer = answers.rbegin();
       answer != answers.rend() && answer - answers.rbegin() < kReportedRows; ++answer) {
    summary["most_uncertain"]["rows"].push_back({{"question", answer->question->text},
                                                 {"answer", answer->text},
                                                 {"confidence", answer->confidence},
                                                 {"agreement", answer->agreement}});
  }
}

}  // namespace dropcast
