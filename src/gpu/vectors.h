// How kernels load, store and convert vectors of 8 numbers.

#pragma once

#include <cmath>
#include <cstring>
#include <type_traits>

#include "gpu/format.h"
#include "gpu/team.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#else
#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>

#include <bit>
#endif

namespace dropcast {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

/// What one instruction moves. Its address must be aligned.
struct alignas(16) Quad {
  uint32_t words[4];
};
using Vector = float[kVector];

struct alignas(8) FloatPair {
  float first, second;
};

#ifdef __CUDACC__
DROPCAST_DEVICE float as_float(uint32_t bits) { return __uint_as_float(bits); }
DROPCAST_DEVICE uint32_t as_bits(float x) { return __float_as_uint(x); }
DROPCAST_DEVICE Quad load_quad(const void* from) {
  const uint4 quad = *static_cast<const uint4*>(from);
  return {{quad.x, quad.y, quad.z, quad.w}};
}
DROPCAST_DEVICE void store_quad(void* to, const Quad& quad) {
  *static_cast<uint4*>(to) = {quad.words[0], quad.words[1], quad.words[2], quad.words[3]};
}
DROPCAST_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
#else
inline float as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t as_bits(float x) { return std::bit_cast<uint32_t>(x); }
/// A GPU faults at any other address, so the host does too.
inline void check_aligned(const void* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(Quad) != 0) std::abort();
}
inline Quad load_quad(const void* from) {
  check_aligned(from);
  Quad quad{};
  std::memcpy(&quad, from, sizeof quad);
  return quad;
}
inline void store_quad(void* to, const Quad& quad) {
  check_aligned(to);
  std::memcpy(to, &quad, sizeof quad);
}
inline float fast_exp2(float x) { return std::exp2(x); }
#endif

/// Two 16-bit numbers in a word, the first in its low half.
template <Format kFormat>
DROPCAST_DEVICE FloatPair widen_pair(uint32_t word) {
  if constexpr (kFormat == Format::kBFloat) {
    return {as_float(word << 16), as_float(word & 0xFFFF0000U)};
  } else {
#ifdef __CUDACC__
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(word));
    return {pair.x, pair.y};
#else
    return {c10::Half(word, c10::Half::from_bits()), c10::Half(word >> 16, c10::Half::from_bits())};
#endif
  }
}

template <Format kFormat>
DROPCAST_DEVICE uint32_t narrow_pair(float first, float second) {
#ifdef __CUDACC__
  if constexpr (kFormat == Format::kBFloat) {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
#else
  using Narrow = std::conditional_t<kFormat == Format::kBFloat, c10::BFloat16, c10::Half>;
  return Narrow(first).x | static_cast<uint32_t>(Narrow(second).x) << 16;
#endif
}

/// The nearest number with that many fewer bits: 16 for bfloat16, and 13 for TF32.
DROPCAST_DEVICE float high_part(float x, int n_cut) {
  return x == x ? as_float((as_bits(x) + (1U << (n_cut - 1))) >> n_cut << n_cut) : x;
}

template <Format kFormat>
DROPCAST_DEVICE Quad narrow_vector(const Vector& x) {
  Quad quad;
  DROPCAST_FOR(i, 4) quad.words[i] = narrow_pair<kFormat>(x[2 * i], x[2 * i + 1]);
  return quad;
}

/// Where a vector lies: `n` of its numbers are there, `step` elements apart, from `offset` on.
struct Stretch {
  int64_t offset = 0;
  int n = kVector;
  bool is_aligned = true;  ///< If so, `step` is 1, and all 8 could be moved at once.
  int64_t step = 1;

  DROPCAST_DEVICE bool is_whole() const { return is_aligned && n == kVector; }
};

/// Loads a vector from each place that has any numbers, with zeros for those that are not there.
/// All loads are under way before the first is needed.
template <Format kFormat, int kCount>
DROPCAST_DEVICE void load_vectors(const void* base, const Stretch (&places)[kCount],
                                  Vector (&x)[kCount]) {
  constexpr bool kIsFloat = kFormat == Format::kFloat;
  using Number = std::conditional_t<kIsFloat, uint32_t, uint16_t>;
  constexpr int kQuads = kIsFloat ? 2 : 1;
  Quad quads[kCount][kQuads] = {};
  DROPCAST_FOR(v, kCount) DROPCAST_FOR(q, kQuads) {
    if (places[v].is_whole())
      quads[v][q] = load_quad(static_cast<const Number*>(base) + places[v].offset + 4 * q);
  }
  DROPCAST_FOR(v, kCount) {
    if (places[v].is_whole() || places[v].n <= 0) continue;
    const Number* from = static_cast<const Number*>(base) + places[v].offset;
    DROPCAST_EACH(i) {
      const uint32_t bits = i < places[v].n ? from[i * places[v].step] : 0;
      if constexpr (kIsFloat) {
        quads[v][i / 4].words[i % 4] = bits;
      } else {
        quads[v][0].words[i / 2] |= bits << (i % 2 * 16);
      }
    }
  }
  DROPCAST_FOR(v, kCount) DROPCAST_EACH(i) {
    if constexpr (kIsFloat) {
      x[v][i] = as_float(quads[v][i / 4].words[i % 4]);
    } else {
      const FloatPair pair = widen_pair<kFormat>(quads[v][0].words[i / 2]);
      x[v][i] = i % 2 == 0 ? pair.first : pair.second;
    }
  }
}

template <int kCount>
DROPCAST_DEVICE void load_vectors(Format format, const void* base, const Stretch (&places)[kCount],
                                  Vector (&x)[kCount]) {
  if (format == Format::kFloat) return load_vectors<Format::kFloat>(base, places, x);
  if (format == Format::kHalf) return load_vectors<Format::kHalf>(base, places, x);
  load_vectors<Format::kBFloat>(base, places, x);
}

/// The place's `step` must be 1.
template <Format kFormat>
DROPCAST_DEVICE void store_vector(void* base, const Stretch& place, const Vector& x) {
  if constexpr (kFormat == Format::kFloat) {
    float* to = static_cast<float*>(base) + place.offset;
    if (place.is_whole()) {
      store_quad(to, {{as_bits(x[0]), as_bits(x[1]), as_bits(x[2]), as_bits(x[3])}});
      store_quad(to + 4, {{as_bits(x[4]), as_bits(x[5]), as_bits(x[6]), as_bits(x[7])}});
      return;
    }
    DROPCAST_EACH(i) {
      if (i < place.n) to[i] = x[i];
    }
  } else {
    uint16_t* to = static_cast<uint16_t*>(base) + place.offset;
    const Quad quad = narrow_vector<kFormat>(x);
    if (place.is_whole()) return store_quad(to, quad);
    DROPCAST_EACH(i) {
      if (i < place.n) to[i] = static_cast<uint16_t>(quad.words[i / 2] >> (16 * (i % 2)));
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace dropcast
