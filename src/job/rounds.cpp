#include "job/rounds.h"

namespace dropcast {
namespace {

/// The ranks at those places in each row group.
std::vector<int> team_of(const Grid& grid, Range places) {
  std::vector<int> team;
  for (int group = 0; group < grid.n_row_groups; ++group) {
    for (int64_t place = places.begin; place < places.end; ++place)
      team.push_back(grid.leader(group) + static_cast<int>(place));
  }
  return team;
}

class RoundList {
 public:
  explicit RoundList(const Grid& grid)
      : first_free_(static_cast<size_t>(grid.group_size) * grid.n_row_groups) {}

  void add(Turn turn) {
    size_t round = 0;
    for (const int rank : turn.team) round = std::max(round, first_free_[rank]);
    for (const int rank : turn.team) first_free_[rank] = round + 1;
    if (round == rounds_.size()) rounds_.emplace_back();
    rounds_[round].push_back(std::move(turn));
  }

  const std::vector<Round>& rounds() const { return rounds_; }

 private:
  std::vector<size_t> first_free_;
  std::vector<Round> rounds_;
};

}  // namespace

std::vector<Round> plan_rounds(const Grid& grid, int64_t n_at_once,
                               const std::vector<bool>& is_done) {
  RoundList list(grid);
  for (int place = 0; place < grid.group_size; ++place) {
    for (int64_t member = 0; member < grid.n_members; ++member) {
      const Range share = grid.samples(place, member);
      const auto is_left = [&](int64_t sample) {
        return sample < share.end && !is_done[member * grid.n_samples + sample];
      };
      for (Range run{share.begin, share.begin}; run.begin < share.end; run.begin = run.end) {
        while (run.size() < n_at_once && is_left(run.end)) ++run.end;
        if (run.empty()) {
          ++run.end;
        } else {
          list.add({member, run, team_of(grid, {place, place + 1})});
        }
      }
    }
  }
  return list.rounds();
}

std::vector<Round> plan_plain_rounds(const Grid& grid) {
  RoundList list(grid);
  for (int64_t member = 0; member < grid.n_members; ++member)
    list.add({member, {}, team_of(grid, grid.holders(member))});
  return list.rounds();
}

}  // namespace dropcast
