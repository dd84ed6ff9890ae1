// A chain is a list of steps, which each element of a value goes through in one pass over memory.
// This is the form in which the CPU's kernel and the GPU's take it.

#pragma once

#include "gpu/format.h"
#include "random/draw.h"
#include "support/range.h"

namespace dropcast {

/// What a step makes of x, which is float32, given its numbers a, b and c.
enum class StepKind : uint8_t {
  kLoad,      ///< The operand.
  kAdd,       ///< x + a * operand
  kMultiply,  ///< x * operand
  kDivide,    ///< x / operand
  kStore,
  kMask,       ///< x * a + b where it is kept, and x * 0 + c elsewhere.
  kScale,      ///< x * a + b
  kQuotient,   ///< x / a
  kClamp,      ///< From a to b.
  kLeakyRelu,  ///< With the slope a.
  kElu,        ///< x * b, or below zero a * expm1(x * c).
  kGelu,
  kTanhGelu,
  kSilu,
  kSigmoid,
  kTanh,
  kHardSwish,
  // These take whole lines. The norms have the epsilon a.
  kLayerNorm,
  kRmsNorm,
  kSoftmax,
};

/// Whether it is a function of x alone.
constexpr bool is_function(StepKind kind) {
  return kind >= StepKind::kScale && kind < StepKind::kLayerNorm;
}
constexpr bool takes_lines(StepKind kind) { return kind >= StepKind::kLayerNorm; }

constexpr int kMostSteps = 24;
/// A warp holds a whole line in its registers.
constexpr int64_t kLongestLine = 2048;

/// An operand has an element for each [item, line, column]. Where it is broadcast, its stride is 0.
struct ChainStep {
  StepKind kind = StepKind::kLoad;
  Format format = Format::kFloat;
  bool is_shared = false;   ///< The operand has one item for each `n_samples`.
  bool is_aligned = false;  ///< Its lines are dense, and start at multiples of 16 bytes.
  float a = 0;
  float b = 0;
  float c = 0;
  float limit = 0;  ///< If not 0, an operand that is NaN or beyond this has overflowed.
  void* data = nullptr;
  int64_t item_stride = 0;
  int64_t line_stride = 0;
  int64_t column_stride = 0;
};

struct ChainWork {
  ChainStep steps[kMostSteps];  // NOLINT(modernize-avoid-c-arrays): for device code.
  int n_steps = 0;
  int64_t n_items = 1;
  int64_t n_lines = 1;
  int64_t n_columns = 1;
  int64_t n_samples = 1;
  bool takes_lines = false;
  int32_t* overflow = nullptr;  ///< As in `Tile`.
};

/// Queues the kernel on the current stream. A mask's operand is bits, with strides in bytes. The
/// work may have `kMostIndex` vectors.
void chain_on_gpu(const ChainWork& work);

/// The CPU divides the work into this many pieces. `draw` is for the mask, and null without one.
int64_t n_chain_pieces(const ChainWork& work, const Draw* draw);
/// All operands are float32, with column strides of 0 or 1. It draws the masks itself.
void chain_vector(const ChainWork& work, const Draw* draw, const Drop& drop, Range pieces);
/// Takes a step that `is_function` in place.
void apply_step(const ChainStep& step, float* values, int64_t n);

}  // namespace dropcast
