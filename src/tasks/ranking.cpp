#include "tasks/ranking.h"

#include <algorithm>
#include <cmath>

namespace dropcast {
namespace {

/// Sorts by falling score and calls `visit(tied rows, the sum of their flags)`.
template <typename Visit>
void for_each_tie(std::vector<Ranked>& rows, const Visit& visit) {
  std::ranges::sort(rows, std::greater(), &Ranked::score);
  for (Range tie; tie.end < std::ssize(rows);) {
    double n_flags = 0;
    for (tie.begin = tie.end;
         tie.end < std::ssize(rows) && rows[tie.end].score == rows[tie.begin].score; ++tie.end) {
      n_flags += rows[tie.end].flag;
    }
    visit(tie, n_flags);
  }
}

/// Bins of equal size, counted from the least confident row.
double adaptive_ece(const std::vector<Ranked>& rows, int n_bins) {
  const Range all{0, std::ssize(rows)};
  double total = 0;
  for (int bin = 0; bin < n_bins; ++bin) {
    double gap = 0;
    for (int64_t i = all.share(bin, n_bins).begin; i < all.share(bin, n_bins).end; ++i) {
      gap += 1.0 - rows[all.end - 1 - i].flag - rows[all.end - 1 - i].score;
    }
    total += std::abs(gap);
  }
  return total / static_cast<double>(all.end);
}

}  // namespace

void append_ranked(std::vector<Ranked>& rows, const at::Tensor& scores, const at::Tensor& flags) {
  const at::Tensor pairs = at::stack({scores.to(at::kFloat), flags.to(at::kFloat)}, 1);
  const auto* values = pairs.const_data_ptr<float>();
  for (int64_t i = 0; i < pairs.size(0); ++i) rows.push_back({values[2 * i], values[2 * i + 1]});
}

void score_selection(std::vector<Ranked> rows, int n_bins, Json& metrics, Json& curves) {
  constexpr int64_t kCurvePoints = 200;
  for_each_tie(rows, [&](Range tie, double n_wrong) {
    for (int64_t i = tie.begin; i < tie.end; ++i) {
      rows[i].flag = static_cast<float>(n_wrong / static_cast<double>(tie.size()));
    }
  });
  metrics["adaptive_ece"] = adaptive_ece(rows, n_bins);
  const int64_t n = std::ssize(rows);
  double n_wrong = 0;
  double risk_area = 0;
  double generalised_area = 0;
  double risk_at_80 = 0;
  for (int64_t i = 0; i < n; ++i) {
    n_wrong += rows[i].flag;
    const double risk = n_wrong / static_cast<double>(i + 1);
    const double coverage = static_cast<double>(i + 1) / static_cast<double>(n);
    const double weight =
        n == 1 ? 1 : (i == 0 || i == n - 1 ? 0.5 : 1) / static_cast<double>(n - 1);
    risk_area += weight * risk;
    generalised_area += weight * risk * coverage;
    if (i + 1 == ceil_div(4 * n, 5)) risk_at_80 = risk;
    if ((n - 1 - i) % ceil_div(n, kCurvePoints) == 0)
      curves["risk_coverage"].push_back({coverage, risk});
  }
  metrics["aurc"] = risk_area;
  metrics["augrc"] = generalised_area;
  metrics["risk_at_80_coverage"] = risk_at_80;
}

Json score_detection(std::vector<Ranked> rows) {
  const auto n_out = static_cast<double>(std::ranges::count(rows, 1.0F, &Ranked::flag));
  const double n_in = static_cast<double>(rows.size()) - n_out;
  double n_found = 0;
  double auroc = 0;
  double aupr = 0;
  double fpr95 = 1;
  for_each_tie(rows, [&](Range tie, double n_tied_out) {
    auroc += (static_cast<double>(tie.size()) - n_tied_out) * (n_found + n_tied_out / 2);
    n_found += n_tied_out;
    aupr += n_tied_out * n_found / static_cast<double>(tie.end);
    if (20 * n_found >= 19 * n_out) {
      fpr95 = std::min(fpr95, (static_cast<double>(tie.end) - n_found) / n_in);
    }
  });
  return {{"auroc", auroc / n_in / n_out}, {"aupr", aupr / n_out}, {"fpr95", fpr95}};
}

double conformal_quantile(const at::Tensor& scores, double coverage) {
  // The margin keeps a product that should be whole, such as 20 * 0.9, from rounding up.
  const auto rank =
      static_cast<int64_t>(std::ceil(static_cast<double>(scores.numel() + 1) * coverage - 1e-9));
  if (rank > scores.numel()) return std::numeric_limits<double>::infinity();
  return std::get<0>(scores.kthvalue(std::max<int64_t>(rank, 1))).item<double>();
}

}  // namespace dropcast
