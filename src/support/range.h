#pragma once

#include <algorithm>
#include <cstdint>

namespace dropcast {

/// The half-open interval [begin, end), of rows or samples.
struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  int64_t size() const { return end - begin; }
  bool empty() const { return end <= begin; }
  bool operator==(const Range&) const = default;

  Range overlap(Range other) const {
    return {std::max(begin, other.begin), std::min(end, other.end)};
  }
  /// The same range, counted from `origin`.
  Range from(int64_t origin) const { return {begin - origin, end - origin}; }

  /// Piece `index` when cut into pieces of `length`. Pieces past the end are empty.
  Range piece(int64_t index, int64_t length) const {
    return {std::min(end, begin + index * length), std::min(end, begin + (index + 1) * length)};
  }

  /// Share `index` of `n_shares`, whose sizes differ by at most one, the larger ones first.
  Range share(int64_t index, int64_t n_shares) const {
    const auto start = [&](int64_t i) {
      return begin + i * (size() / n_shares) + std::min(i, size() % n_shares);
    };
    return {start(index), start(index + 1)};
  }
};

constexpr int64_t ceil_div(int64_t n, int64_t divisor) { return (n + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t n, int64_t unit) { return ceil_div(n, unit) * unit; }

/// The largest multiple of `unit` within `n`, and at least one unit.
constexpr int64_t whole_units(int64_t n, int64_t unit) { return std::max(unit, n / unit * unit); }

}  // namespace dropcast
