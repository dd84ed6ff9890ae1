#include "select/batch_bald.h"

#include <deque>

namespace dropcast {
namespace {

/// Gains within this of the largest count as equal, and the first row wins. So rounding, which may
/// differ with the ranks, does not decide between rows that are the same.
constexpr double kTie = 1e-6;
/// What rounding can take from a bound.
constexpr double kSlack = 1e-5;
/// Below this gain the batch tells all samples apart, and the next rows would be chosen by
/// rounding.
constexpr double kLeastGain = 1e-5;
constexpr double kNoGain = -std::numeric_limits<double>::infinity();

/// The joint outcomes of the labels of the rows chosen so far. Only rank 0 keeps them.
class JointLabels {
 public:
  JointLabels(int64_t n_samples, int64_t n_draws, uint64_t seed)
      : n_most_(n_draws),
        seed_(seed),
        all_(at::ones({1, n_samples}, at::kDouble)),
        drawn_(at::ones({round_up(n_draws, n_samples), n_samples}, at::kDouble)),
        kinds_(at::zeros({drawn_.size(0)}, at::kLong)) {}

  /// `row` is [classes, samples]. `number` tells its draws from those of other rows.
  void add(const at::Tensor& row, uint32_t number) {
    const at::Tensor p = row.to(at::kDouble);
    const bool stays_exact = all_.defined() && all_.size(0) * p.size(0) <= n_most_;
    all_ = stays_exact ? (all_.unsqueeze(1) * p).flatten(0, 1) : at::Tensor();
    const at::Tensor labels = draw_labels(p, number);
    drawn_ *= p.index_select(0, labels);
    drawn_ = at::threshold(drawn_ / drawn_.amax(1, true), 1e-200, 0);
    kinds_ = std::get<1>(at::_unique(kinds_ * p.size(0) + labels, true, true));
  }

  Outcomes outcomes() const {
    if (all_.defined()) return Outcomes::of(all_);
    const at::Tensor counts = at::bincount(kinds_).to(at::kDouble);
    return Outcomes::of(
        at::zeros({counts.size(0), drawn_.size(1)}, at::kDouble).index_copy_(0, kinds_, drawn_),
        counts);
  }

 private:
  /// The samples take turns as the true model.
  at::Tensor draw_labels(const at::Tensor& p, uint32_t number) const {
    std::vector<double> uniform(drawn_.size(0));
    for (uint32_t i = 0; i < uniform.size(); ++i)
      uniform[i] = draw_for_choice(seed_, number + 1, i);
    const at::Tensor sums = p.t().cumsum(1).contiguous();
    const at::Tensor marks =
        at::tensor(uniform, at::kDouble).view({p.size(1), -1}) * sums.slice(1, -1);
    return at::searchsorted(sums, marks).flatten();
  }

  int64_t n_most_;
  uint64_t seed_;
  at::Tensor all_;    ///< [outcomes, samples]: their likelihoods, while they are few.
  at::Tensor drawn_;  ///< The same for the draws, each up to a factor.
  at::Tensor kinds_;  ///< The same number for draws that agree in all labels.
};

/// One rank's gains for one pick.
///
/// Entropy is concave, so coarser outcomes give an upper bound on a row's gain. A row whose bound
/// is under the best gain so far can't be chosen, and needs no finer ones.
class Gains {
 public:
  Gains(std::vector<Outcomes> levels, const Shape& chosen)
      : levels_(std::move(levels)),
        chosen_(chosen),
        sample_weights_((levels_.back().posteriors * levels_.back().weights).sum(1)) {}

  at::Tensor operator()(const at::Tensor& rows, Range positions) {
    at::Tensor floor = own_entropy(rows, sample_weights_);
    for (const int64_t position : chosen_) {
      if (position >= positions.begin && position < positions.end)
        floor[position - positions.begin].fill_(INFINITY);
    }
    at::Tensor gains = at::full_like(floor, kNoGain);
    at::Tensor open = floor.isfinite().nonzero().flatten();
    const auto gains_of = [&](const at::Tensor& some, const Outcomes& level) {
      return entropy_given(some.size(0) == rows.size(0) ? rows : rows.index_select(0, some),
                           level) -
             floor.index_select(0, some);
    };
    for (size_t i = 0; i + 1 < levels_.size() && open.numel() > 0; ++i) {
      const at::Tensor bounds = gains_of(open, levels_[i]);
      // The most promising row sets the mark for the others.
      if (bounds.max().item<double>() > best_)
        best_ = std::max(
            best_,
            gains_of(open.index_select(0, bounds.argmax().view(1)), levels_.back()).item<double>());
      open = open.masked_select(bounds >= best_ - kTie - kSlack);
    }
    if (open.numel() == 0) return gains;
    gains.index_copy_(0, open, gains_of(open, levels_.back()));
    best_ = std::max(best_, gains.max().item<double>());
    return gains;
  }

 private:
  std::vector<Outcomes> levels_;  ///< From the coarsest to the true ones.
  const Shape& chosen_;
  at::Tensor sample_weights_;
  double best_ = kNoGain;
};

std::vector<Outcomes> share_levels(const Pool& pool, const JointLabels& joint) {
  constexpr int64_t kCoarsest = 48;
  constexpr int64_t kFiner = 8;
  const Outcomes finest = pool.is_root() ? joint.outcomes() : Outcomes();
  const int64_t n_outcomes = pool.from_root(pool.is_root() ? finest.size() : 0);
  std::vector<Outcomes> levels;
  // A level must save more than it takes to make.
  for (int64_t n = kCoarsest; 3 * n <= n_outcomes && 2 * n <= pool.n_rows() * pool.n_classes() / 8;
       n *= kFiner)
    levels.push_back(pool.share(pool.is_root() ? finest.coarser(n) : Outcomes()));
  levels.push_back(pool.share(finest));
  return levels;
}

/// On rank 0, the best row's gain and position.
std::pair<double, int64_t> find_best(const Pool& pool, const JointLabels& joint,
                                     const Shape& chosen) {
  // Each has a larger gain than all before it, and is within a tie of the largest.
  std::deque<std::pair<double, int64_t>> leaders{{kNoGain, 0}};
  pool.score(Gains(share_levels(pool, joint), chosen), [&](Range rows, const at::Tensor& gains) {
    const auto gain = gains.accessor<double, 1>();
    for (int64_t i = 0; i < rows.size(); ++i) {
      if (gain[i] <= leaders.back().first) continue;
      leaders.emplace_back(gain[i], rows.begin + i);
      while (leaders.front().first < gain[i] - kTie) leaders.pop_front();
    }
  });
  return leaders.front();
}

}  // namespace

Choice choose_batch(const Pool& pool, int64_t n_picks, int64_t n_draws, uint64_t seed) {
  const auto no_labels = [&] {
    return JointLabels(pool.n_samples(), pool.is_root() ? n_draws : 0, seed);
  };
  JointLabels joint = no_labels();
  Choice choice;
  for (bool is_new = true; std::ssize(choice.positions) < std::min(n_picks, pool.n_rows());) {
    const auto [gain, best] = find_best(pool, joint, choice.positions);
    const int64_t position = pool.from_root(gain < kLeastGain && !is_new ? -1 : best);
    is_new = position < 0;
    if (is_new) {
      joint = no_labels();
      continue;
    }
    if (pool.is_root())
      joint.add(pool.read({position, position + 1})[0],
                static_cast<uint32_t>(choice.positions.size()));
    choice.positions.push_back(position);
    choice.gains.push_back(std::max(gain, 0.0));
  }
  return choice;
}

}  // namespace dropcast
