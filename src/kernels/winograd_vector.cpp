#include "kernels/winograd_vector.h"

#include <hwy/aligned_allocator.h>

#include "kernels/gemm_vector.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/winograd_vector.cpp"
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace dropcast::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::CappedTag<float, 16>;
using Vector = hn::Vec<Floats>;
using Line = std::array<Vector, Winograd::kPatch>;

constexpr int64_t kLanes = hn::MaxLanes(Floats());
constexpr int kSide = Winograd::kPatch;
constexpr float kA = Winograd::kNear;
constexpr float kB = Winograd::kFar;
/// Patches at a time: enough to reuse the weights, and few enough to stay in cache.
constexpr int64_t kGroup = 24;

HWY_INLINE Vector plus(Vector base, float factor, Vector x) {
  return hn::MulAdd(hn::Set(Floats(), factor), x, base);
}

HWY_INLINE Line to_points(const Line& d) {
  const Vector even_a = plus(d[4], -kB * kB, d[2]);
  const Vector odd_a = plus(d[3], -kB * kB, d[1]);
  const Vector even_b = plus(d[4], -kA * kA, d[2]);
  const Vector odd_b = plus(d[3], -kA * kA, d[1]);
  const auto end = [&](int i) HWY_ATTR {
    return plus(plus(d[i + 4], -kA * kA - kB * kB, d[i + 2]), kA * kA * kB * kB, d[i]);
  };
  return {end(0),
          plus(even_a, kA, odd_a),
          plus(even_a, -kA, odd_a),
          plus(even_b, kB, odd_b),
          plus(even_b, -kB, odd_b),
          end(1)};
}

template <int kStep>
HWY_INLINE std::array<Vector, kStep> from_points(const Line& m) {
  const Vector even_a = hn::Add(m[1], m[2]);
  const Vector odd_a = hn::Sub(m[1], m[2]);
  const Vector even_b = hn::Add(m[3], m[4]);
  const Vector odd_b = hn::Sub(m[3], m[4]);
  const Vector first = hn::Add(hn::Add(m[0], even_a), even_b);
  const Vector zero = hn::Zero(Floats());
  if constexpr (kStep == 2) {
    return {first, plus(plus(m[5], kA, odd_a), kB, odd_b)};
  } else {
    return {first, plus(plus(zero, kA, odd_a), kB, odd_b),
            plus(plus(zero, kA * kA, even_a), kB * kB, even_b),
            plus(plus(m[5], kA * kA * kA, odd_a), kB * kB * kB, odd_b)};
  }
}

/// One vector of channels of one patch, from `load(y, x)` to the 36 planes.
template <typename Load>
HWY_INLINE void transform_input(const Load& load, float* planes, int64_t plane_stride) {
  std::array<Line, kSide> lines;  // NOLINT(*-member-init)
  HWY_UNROLL(6)
  for (int y = 0; y < kSide; ++y)
    lines[y] = to_points({load(y, 0), load(y, 1), load(y, 2), load(y, 3), load(y, 4), load(y, 5)});
  HWY_UNROLL(6)
  for (int x = 0; x < kSide; ++x) {
    const Line column =
        to_points({lines[0][x], lines[1][x], lines[2][x], lines[3][x], lines[4][x], lines[5][x]});
    HWY_UNROLL(6)
    for (int y = 0; y < kSide; ++y)
      hn::StoreU(column[y], Floats(), planes + (y * kSide + x) * plane_stride);
  }
}

struct Place {
  int64_t image, depth, top, left;
};

HWY_INLINE Place place_of(const Winograd& layer, int64_t patch) {
  const int64_t within = patch % layer.n_per_image() / layer.n_deep();
  return {patch / layer.n_per_image(), patch % layer.n_deep(),
          within / layer.n_across() * layer.step, within % layer.n_across() * layer.step};
}

HWY_INLINE void read_patch(const Winograd& layer, Place place, const float* input, float* planes,
                           int64_t plane_stride) {
  const Floats floats;
  const auto [height, width] = layer.input_size;
  const int64_t n = layer.n_inputs;
  const int64_t top = place.top - layer.padding[0];
  const int64_t left = place.left - layer.padding[1];
  const int64_t line = width * n;
  const int64_t depth = place.depth - layer.depth_padding;
  const int64_t corner =
      ((place.image * layer.input_depth + depth) * height + top) * line + left * n;
  const bool has_slice = depth >= 0 && depth < layer.input_depth;
  const bool is_inside =
      has_slice && top >= 0 && left >= 0 && top + kSide <= height && left + kSide <= width;
  for (int64_t c = 0; c < n; c += kLanes) {
    const auto inner = [&](int y, int x) HWY_ATTR {
      return hn::LoadU(floats, input + (corner + y * line + x * n + c));
    };
    const auto edge = [&, h = height, w = width](int y, int x) HWY_ATTR {
      if (!has_slice || top + y < 0 || top + y >= h || left + x < 0 || left + x >= w)
        return hn::Zero(floats);
      return hn::LoadN(floats, input + (corner + y * line + x * n + c), n - c);
    };
    const auto last = [&](int y, int x) HWY_ATTR {
      return hn::LoadN(floats, input + (corner + y * line + x * n + c), n - c);
    };
    if (is_inside && c + kLanes <= n) {
      transform_input(inner, planes + c, plane_stride);
    } else if (is_inside) {
      transform_input(last, planes + c, plane_stride);
    } else {
      transform_input(edge, planes + c, plane_stride);
    }
  }
}

template <int kStep>
HWY_INLINE void write_patch(const Winograd& layer, Place place, const float* planes,
                            int64_t plane_stride, float* output) {
  const Floats floats;
  const auto [height, width] = layer.output_size;
  const int64_t n = layer.n_outputs;
  float* corner =
      output + (((place.image * layer.output_depth() + place.depth) * height + place.top) * width +
                place.left) *
                   n;
  // The corners see all of the patch's pixels between them, and an output's first channels are a
  // lower bound on its size.
  Vector largest = hn::Zero(floats);
  std::array<Vector, size_t{kStep} * kStep> firsts;  // NOLINT(*-member-init)
  for (int64_t c = 0; c < n; c += kLanes) {
    std::array<std::array<Vector, kStep>, kSide> lines;  // NOLINT(*-member-init)
    HWY_UNROLL(6)
    for (int y = 0; y < kSide; ++y) {
      const auto at = [&](int x) HWY_ATTR {
        return hn::Load(floats, planes + (y * kSide + x) * plane_stride + c);
      };
      lines[y] = from_points<kStep>({at(0), at(1), at(2), at(3), at(4), at(5)});
    }
    const Vector bias = hn::LoadN(floats, layer.bias + c, n - c);
    HWY_UNROLL(4)
    for (int x = 0; x < kStep; ++x) {
      const auto column = from_points<kStep>(
          {lines[0][x], lines[1][x], lines[2][x], lines[3][x], lines[4][x], lines[5][x]});
      HWY_UNROLL(4)
      for (int y = 0; y < kStep; ++y) {
        Vector sum = hn::Add(column[y], bias);
        if (y % (kStep - 1) == 0 && x % (kStep - 1) == 0) largest = hn::Max(largest, hn::Abs(sum));
        const bool is_outside = place.top + y >= height || place.left + x >= width;
        if (c == 0) firsts[y * kStep + x] = is_outside ? hn::Inf(floats) : sum;
        if (is_outside) continue;
        if (layer.has_relu) sum = hn::IfThenZeroElse(hn::Lt(sum, hn::Zero(floats)), sum);
        if (c + kLanes <= n) {
          hn::StoreU(sum, floats, corner + (y * width + x) * n + c);
        } else {
          hn::StoreN(sum, floats, corner + (y * width + x) * n + c, n - c);
        }
      }
    }
  }
  const Vector least =
      hn::Mul(hn::MaxOfLanes(floats, largest), hn::Set(floats, 1 / Winograd::kMostRatio));
  for (const Vector& first : firsts) {
    if (hn::AllFalse(floats, hn::Ge(hn::Abs(first), least))) layer.is_uneven[place.image] = true;
  }
}

void convolve_groups(const Winograd& given, Range patches, const float* input, float* output) {
  const Winograd layer = given;  // A copy, which the stores can't alias.
  // In a volume, a row of the product runs on into the patches behind its own, so they lie close.
  const int64_t n_in = layer.kernel_depth > 1 ? layer.n_inputs : round_up(layer.n_inputs, 16);
  const int64_t n_terms = layer.kernel_depth * layer.n_inputs;
  const int64_t n_out = round_up(layer.n_outputs, 16);
  // The extra line keeps the planes from falling on the same lines of the cache.
  const int64_t in_stride = round_up((kGroup + layer.kernel_depth - 1) * n_in, 16) + 16;
  const int64_t out_stride = kGroup * n_out + 16;
  const auto before = hwy::AllocateAligned<float>(kSide * kSide * in_stride);
  const auto after = hwy::AllocateAligned<float>(kSide * kSide * out_stride);
  std::array<Place, kGroup> places{};
  for (int64_t index = 0; index * kGroup < patches.size(); ++index) {
    const Range group = patches.piece(index, kGroup);
    const int64_t end =
        std::min(group.end + layer.kernel_depth - 1, round_up(group.end, layer.n_deep()));
    for (int64_t i = 0; i < end - group.begin; ++i) {
      const Place place = place_of(layer, group.begin + i);
      if (i < group.size()) places[i] = place;
      read_patch(layer, place, input, &before[i * n_in], in_stride);
    }
    const int64_t n_rows = end - group.begin - (layer.kernel_depth - 1);
    for (int64_t plane = 0; plane < kSide * kSide; ++plane) {
      multiply({n_rows, n_terms, n_out, &before[plane * in_stride], n_in,
                layer.weights + plane * n_terms * n_out, n_out, &after[plane * out_stride], n_out});
    }
    for (int64_t i = 0; i < n_rows; ++i) {
      if (places[i].depth >= layer.output_depth()) continue;
      if (layer.step == 4) write_patch<4>(layer, places[i], &after[i * n_out], out_stride, output);
      if (layer.step == 2) write_patch<2>(layer, places[i], &after[i * n_out], out_stride, output);
    }
  }
}

}  // namespace dropcast::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace dropcast {

HWY_EXPORT(convolve_groups);

void convolve_patches(const Winograd& layer, Range patches, const float* input, float* output) {
  HWY_DYNAMIC_DISPATCH(convolve_groups)(layer, patches, input, output);
}

}  // namespace dropcast
#endif
