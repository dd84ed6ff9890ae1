#include "tasks/answer_scores.h"

#include <utf8proc.h>

#include <algorithm>
#include <boost/locale/encoding_utf.hpp>
#include <iterator>

namespace dropcast {
namespace {

using boost::locale::conv::utf_to_utf;
using Text = std::u32string;

// The scripts are Python, so these follow its string methods and its regular expressions.
const utf8proc_property_t& property(char32_t c) {
  return *utf8proc_get_property(static_cast<utf8proc_int32_t>(c));
}

bool is_cased(char32_t c) {
  return property(c).category >= UTF8PROC_CATEGORY_LU &&
         property(c).category <= UTF8PROC_CATEGORY_LT;
}

bool is_word_character(char32_t c) {
  const int category = property(c).category;
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LO) ||
         (category >= UTF8PROC_CATEGORY_ND && category <= UTF8PROC_CATEGORY_NO);
}

bool is_space(char32_t c) {
  const int direction = property(c).bidi_class;
  return property(c).category == UTF8PROC_CATEGORY_ZS || direction == UTF8PROC_BIDI_CLASS_WS ||
         direction == UTF8PROC_BIDI_CLASS_B || direction == UTF8PROC_BIDI_CLASS_S;
}

Text lower_without_punctuation(const std::string& utf8) {
  constexpr std::u32string_view kPunctuation = U"!\"#$%&'()*+,-./:;<=>?@[\\]^_`{|}~";
  const Text text = utf_to_utf<char32_t>(utf8);
  Text result;
  for (size_t i = 0; i < text.size(); ++i) {
    const bool ends_word = i > 0 && is_cased(text[i - 1]) && !is_cased(text[i + 1]);
    if (text[i] == U'\u0130') {
      result += U"i\u0307";
    } else if (text[i] == U'\u03A3' && ends_word) {
      result += U'\u03C2';
    } else if (kPunctuation.find(text[i]) == Text::npos) {
      result += static_cast<char32_t>(utf8proc_tolower(static_cast<utf8proc_int32_t>(text[i])));
    }
  }
  return result;
}

Text without_articles(Text text) {
  for (auto word = text.begin();
       (word = std::find_if(word, text.end(), is_word_character)) != text.end();) {
    const auto end = std::find_if_not(word, text.end(), is_word_character);
    if (const Text found(word, end); found == U"a" || found == U"an" || found == U"the")
      std::fill(word, end, U' ');
    word = end;
  }
  return text;
}

std::vector<Text> split_words(const Text& text) {
  std::vector<Text> words;
  for (auto word = text.begin();
       (word = std::find_if_not(word, text.end(), is_space)) != text.end();) {
    const auto end = std::find_if(word, text.end(), is_space);
    words.emplace_back(word, end);
    word = end;
  }
  return words;
}

std::vector<Text> squad_words(const std::string& text) {
  return split_words(without_articles(lower_without_punctuation(text)));
}

Text klue_text(const std::string& text) {
  Text joined;
  for (const Text& word : split_words(lower_without_punctuation(text)))
    joined += (joined.empty() ? U"" : U" ") + word;
  return joined;
}

/// The harmonic mean of precision and recall. Two empty answers agree.
double f_score(size_t n_common, size_t n_answer, size_t n_truth) {
  return n_answer + n_truth == 0
             ? 1
             : 2 * static_cast<double>(n_common) / static_cast<double>(n_answer + n_truth);
}

size_t count_common(std::vector<Text> a, std::vector<Text> b) {
  std::ranges::sort(a);
  std::ranges::sort(b);
  std::vector<Text> common;
  std::ranges::set_intersection(a, b, std::back_inserter(common));
  return common.size();
}

size_t longest_common_run(const Text& a, const Text& b) {
  size_t longest = 0;
  // runs[i] is the length of the common run that ends at `c` and at b[i - 1].
  std::vector<size_t> runs(b.size() + 1);
  for (const char32_t c : a) {
    for (size_t i = b.size(); i > 0; --i) {
      runs[i] = b[i - 1] == c ? runs[i - 1] + 1 : 0;
      longest = std::max(longest, runs[i]);
    }
  }
  return longest;
}

}  // namespace

AnswerScores score_answer(const std::string& answer, const std::vector<std::string>& truths) {
  const std::vector<Text> words = squad_words(answer);
  const Text characters = klue_text(answer);
  const bool has_words =
      std::ranges::any_of(truths, [](const auto& truth) { return !squad_words(truth).empty(); });
  AnswerScores best;
  for (const std::string& truth : truths.empty() ? std::vector<std::string>{""} : truths) {
    const Text true_characters = klue_text(truth);
    if (characters == true_characters) best.klue_exact_match = 1;
    best.rouge_w = std::max(best.rouge_w, f_score(longest_common_run(characters, true_characters),
                                                  characters.size(), true_characters.size()));
    const std::vector<Text> true_words = squad_words(truth);
    if (has_words && true_words.empty()) continue;
    if (words == true_words) best.exact_match = 1;
    best.f1 = std::max(best.f1,
                       f_score(count_common(words, true_words), words.size(), true_words.size()));
  }
  return best;
}

std::string slice_text(const std::string& text, size_t begin, size_t end) {
  const Text points = utf_to_utf<char32_t>(text);
  return utf_to_utf<char>(points.substr(std::min(begin, points.size()), end - begin));
}

}  // namespace dropcast
