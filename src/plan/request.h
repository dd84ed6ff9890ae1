#pragma once

#include <array>
#include <bitset>

#include "support/tensors.h"

namespace dropcast {

/// How far a plan departs from the file's graph, from the most to the least.
enum class Rewrites : uint8_t {
  kAll,
  /// Rows and samples run together, and the shared part once for a row, all in ATen.
  kBatching,
  kNone,  ///< The plan is the reference.
};
constexpr std::array kRewritesNames = {"all", "batching", "none"};

/// How matrix products, convolutions and attention multiply. Sums are float32 in all of them.
enum class Arithmetic : uint8_t {
  kFloat,
  kSplit,  ///< Float32 as three products of high and low parts, on a GPU's tensor cores.
  kTf32,
  kHalf,
  kBFloat,
};
constexpr std::array kArithmeticNames = {"fp32", "split", "tf32", "fp16", "bf16"};

inline bool is_float32(Arithmetic arithmetic) { return arithmetic <= Arithmetic::kSplit; }
inline bool is_16_bits(Arithmetic arithmetic) { return arithmetic >= Arithmetic::kHalf; }

/// The fast paths of a GPU, each of which a plan can do without. Most need the chains.
enum class Kernel : uint8_t {
  kChains,
  kGroupNorms,
  kAttention,
  kWideProducts,
  kSplitProducts,
  kFusedRelu,
  kStatistics,
};
constexpr std::array kKernelNames = {"chains",         "group norms", "attention", "wide products",
                                     "split products", "fused ReLU",  "statistics"};

class Kernels {
 public:
  bool has(Kernel kernel) const { return bits_[static_cast<size_t>(kernel)]; }
  void set(Kernel kernel, bool is_on) { bits_[static_cast<size_t>(kernel)] = is_on; }

 private:
  std::bitset<kKernelNames.size()> bits_;
};

struct PlanRequest {
  Rewrites rewrites = Rewrites::kAll;
  at::Device device = at::kCPU;
  int64_t n_samples = 1;         ///< Per row on this rank, to weigh the rewrites by.
  bool ignores_padding = false;  ///< As `Task` says.
  Arithmetic arithmetic = Arithmetic::kFloat;
  Kernels kernels;               ///< Those that have passed their checks.
  bool may_divide_rows = false;  ///< The job can take a row's tokens in parts.
  /// For one part of a split graph: whether it has the model's last layers.
  bool has_last_layers = true;
};

}  // namespace dropcast
