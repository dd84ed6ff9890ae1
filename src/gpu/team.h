// What kernels are written in, so that the host can run the very code that a GPU does.

#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define DROPCAST_HOST_DEVICE __host__ __device__ inline
#define DROPCAST_DEVICE __device__ __forceinline__
#define DROPCAST_UNROLL
#define DROPCAST_UNROLL_ON_GPU _Pragma("unroll")
#else
#define DROPCAST_HOST_DEVICE inline
#define DROPCAST_DEVICE inline
#define DROPCAST_UNROLL _Pragma("GCC unroll 16")
#define DROPCAST_UNROLL_ON_GPU
#endif

// Unrolled loops keep their arrays in registers. The second is over the numbers of a vector.
// NOLINTNEXTLINE(bugprone-macro-parentheses)
#define DROPCAST_FOR(i, n) DROPCAST_UNROLL_ON_GPU for (int i = 0; i < (n); ++i)
#define DROPCAST_EACH(i) DROPCAST_FOR(i, 8)

namespace dropcast {

/// A team is the `kSize` threads that work on one item, each as one `lane`. All of them call
/// `exchange` together, and get the value of the lane whose number differs by the bit `distance`.
struct Solo {
  static constexpr int kSize = 1;
  int lane = 0;

  template <typename T>
  DROPCAST_HOST_DEVICE T exchange(T value, int /*distance*/) const {
    return value;
  }
};

/// These give every lane the result over all lanes. `team_max` passes over a NaN.
template <typename Team, typename T>
DROPCAST_DEVICE T team_sum(const Team& team, T value) {
  for (int distance = Team::kSize / 2; distance > 0; distance /= 2)
    value += team.exchange(value, distance);
  return value;
}

template <typename Team, typename T>
DROPCAST_DEVICE T team_max(const Team& team, T value) {
  for (int distance = Team::kSize / 2; distance > 0; distance /= 2) {
    const T other = team.exchange(value, distance);
    if (other > value) value = other;
  }
  return value;
}

/// Kernels count in 32 bits, up to this.
constexpr int64_t kMostIndex = (int64_t{1} << 31) - 1;

/// Divides numbers up to `kMostIndex` by a multiplication (Granlund and Montgomery, 1994).
struct Divisor {
  uint32_t value = 1;
  uint32_t factor = 1;
  uint32_t shift = 0;

  static Divisor of(int64_t number) {
    const auto value = static_cast<uint64_t>(number);
    uint32_t shift = 0;
    while (uint64_t{1} << shift < value) ++shift;
    return {static_cast<uint32_t>(value),
            static_cast<uint32_t>((((uint64_t{1} << shift) - value) << 32) / value + 1), shift};
  }

  DROPCAST_HOST_DEVICE uint32_t quotient(uint32_t n) const {
    return (static_cast<uint32_t>(static_cast<uint64_t>(n) * factor >> 32) + n) >> shift;
  }
  /// Gives the remainder, and leaves the quotient in `n`.
  DROPCAST_HOST_DEVICE uint32_t take(uint32_t& n) const {
    const uint32_t whole = n;
    n = quotient(n);
    return whole - n * value;
  }
};

}  // namespace dropcast
