#pragma once

#include <cstdint>

namespace dropcast {

/// How numbers lie in a kernel's memory.
enum class Format : uint8_t {
  kFloat,
  kHalf,
  kBFloat,
  /// Float32 as a high part and what that leaves, for products on tensor cores. A line of n numbers
  /// becomes 3n: [low, high, high], to be multiplied by a weight's [high, low, high].
  kSplitBFloat,
  kSplitTf32,  ///< The same in float32, with parts that TF32 holds.
};

/// Kernels take this many neighbours at once.
constexpr int kVector = 8;

}  // namespace dropcast
