#include "tasks/class_scores.h"

#include <algorithm>
#include <cmath>

namespace dropcast {

ClassScores::ClassScores(int64_t n_classes, int64_t top_k, bool ranks)
    : top_k_(top_k),
      ranks_(ranks),
      classes_(n_classes),
      confusion_(n_classes <= kMostConfusedClasses ? n_classes * n_classes : 0) {}

void ClassScores::add(const at::Tensor& probabilities, const at::Tensor& labels) {
  const at::Tensor p = probabilities.to(at::kFloat).contiguous();
  const at::Tensor entropy = entropy_terms(p).sum(1).div_(std::log(p.size(1)));
  const auto label = labels.accessor<int64_t, 1>();
  const auto share = entropy.accessor<float, 1>();
  const auto* row = p.const_data_ptr<float>();
  for (int64_t i = 0; i < label.size(0); ++i, row += classes_.size()) {
    const bool is_right = add_one(row, label[i]);
    Bin& bin =
        entropy_bins_[std::clamp(static_cast<int>(share[i] * kEntropyBins), 0, kEntropyBins - 1)];
    ++bin.n;
    bin.n_right += is_right ? 1 : 0;
  }
}

bool ClassScores::add_one(const float* probabilities, int64_t label) {
  int64_t best = 0;
  int64_t n_ahead = 0;
  for (int64_t c = 0; c < std::ssize(classes_); ++c) {
    const double p = probabilities[c];
    if (p > probabilities[best]) best = c;
    n_ahead += p > probabilities[label] || (p == probabilities[label] && c < label) ? 1 : 0;
    brier_ += c == label ? (1 - p) * (1 - p) : p * p;
  }
  const int is_right = best == label ? 1 : 0;
  const double confidence = probabilities[best];
  ++n_;
  n_in_top_k_ += n_ahead < top_k_ ? 1 : 0;
  nll_ -= std::log(static_cast<double>(std::max(probabilities[label], kLeastProbability)));
  Bin& bin = bins_[std::clamp(static_cast<int>(confidence * kBins), 0, kBins - 1)];
  ++bin.n;
  bin.n_right += is_right;
  bin.confidence += confidence;
  ++classes_[label].n_labelled;
  ++classes_[best].n_predicted;
  classes_[label].n_right += is_right;
  if (!confusion_.empty()) ++confusion_[label * classes_.size() + best];
  if (ranks_) ranked_.push_back({probabilities[best], static_cast<float>(1 - is_right)});
  return best == label;
}

template <typename Self, typename Visit>
void ClassScores::for_each_total(Self& self, const Visit& visit) {
  visit(self.n_);
  visit(self.n_in_top_k_);
  visit(self.nll_);
  visit(self.brier_);
  const auto visit_bins = [&](auto& bins) {
    for (auto& bin : bins) {
      visit(bin.n);
      visit(bin.n_right);
      visit(bin.confidence);
    }
  };
  visit_bins(self.bins_);
  visit_bins(self.entropy_bins_);
  for (auto& count : self.confusion_) visit(count);
  for (auto& entry : self.classes_) {
    visit(entry.n_labelled);
    visit(entry.n_predicted);
    visit(entry.n_right);
  }
}

at::Tensor ClassScores::totals() const {
  std::vector<double> numbers;
  for_each_total(*this, [&](auto total) { numbers.push_back(static_cast<double>(total)); });
  return at::tensor(numbers);
}

void ClassScores::add_totals(const at::Tensor& totals) {
  const double* number = totals.const_data_ptr<double>();
  for_each_total(*this,
                 [&]<typename Total>(Total& total) { total += static_cast<Total>(*number++); });
}

Json ClassScores::result() const {
  Json metrics = Json::object();
  Json curves = Json::object();
  if (n_ == 0) return {{"metrics", metrics}, {"curves", curves}};
  const auto n = static_cast<double>(n_);
  double n_right = 0;
  double gap = 0;
  for (const Bin& bin : bins_) {
    n_right += static_cast<double>(bin.n_right);
    gap += std::abs(static_cast<double>(bin.n_right) - bin.confidence);
    if (bin.n == 0) continue;
    const auto size = static_cast<double>(bin.n);
    curves["reliability"].push_back(
        {bin.confidence / size, static_cast<double>(bin.n_right) / size, bin.n});
  }
  const double bin_width = std::log(classes_.size()) / kEntropyBins;
  for (int i = 0; i < kEntropyBins; ++i) {
    const Bin& bin = entropy_bins_[i];
    curves["entropy"].push_back({(i + 0.5) * bin_width, bin.n_right, bin.n - bin.n_right});
  }
  metrics["accuracy"] = n_right / n;
  if (top_k_ > 1 && top_k_ < std::ssize(classes_)) {
    metrics["top_" + std::to_string(top_k_) + "_accuracy"] = static_cast<double>(n_in_top_k_) / n;
  }
  metrics["nll"] = nll_ / n;
  metrics["brier"] = brier_ / n;
  metrics["ece"] = gap / n;
  if (ranks_) score_selection(ranked_, kBins, metrics, curves);
  Json result = {{"metrics", std::move(metrics)}, {"curves", std::move(curves)}};
  for (auto line = confusion_.begin(); line != confusion_.end(); line += std::ssize(classes_))
    result["confusion"].push_back(Shape(line, line + std::ssize(classes_)));
  return result;
}

void ClassScores::add_overlap(Json& metrics) const {
  double iou_sum = 0;
  double dice_sum = 0;
  int n_present = 0;
  Json each = Json::array();
  for (const Class& entry : classes_) {
    const auto both = static_cast<double>(entry.n_labelled + entry.n_predicted);
    const auto common = static_cast<double>(entry.n_right);
    each.push_back(both == 0 ? Json() : Json(common / (both - common)));
    if (both == 0) continue;
    iou_sum += common / (both - common);
    dice_sum += 2 * common / both;
    ++n_present;
  }
  if (n_present == 0) return;
  metrics["miou"] = iou_sum / n_present;
  metrics["dice"] = dice_sum / n_present;
  metrics["iou_by_class"] = each;
}

}  // namespace dropcast
