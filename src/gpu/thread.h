// One thread of a kernel, and what it does together with others: CUDA's instructions under nvcc,
// and elsewhere calls to the mock GPU, which emulates them.

#pragma once

#include <bit>
#include <type_traits>

#include "gpu/format.h"
#include "gpu/team.h"

namespace dropcast {

// NOLINTBEGIN(modernize-avoid-c-arrays): device code can't index a std::array.

#ifndef __CUDACC__
/// The other threads of a block on the host. Each call returns once they have made it too.
class HostBlock {
 public:
  virtual ~HostBlock() = default;

  virtual uint64_t exchange(uint64_t bits, int distance) = 0;
  virtual bool any(bool flag) = 0;
  virtual void multiply(Format format, float (&sums)[4], const uint32_t (&left)[4], uint32_t right0,
                        uint32_t right1) = 0;
  virtual void load_matrices(bool is_transposed, uint32_t (&words)[4], const uint16_t* row) = 0;
};
#endif

/// As a team, it is a lane of its warp. All lanes must make the warp's calls together.
struct Thread {
  static constexpr int kSize = 32;

  uint32_t block = 0;
  uint32_t index = 0;  ///< In the block.
  int lane = 0;
  void* shared = nullptr;  ///< The block's memory, aligned to 16 bytes.
#ifndef __CUDACC__
  HostBlock* host = nullptr;
#endif

  template <typename T>
  DROPCAST_DEVICE T exchange(T value, int distance) const {
#ifdef __CUDACC__
    return __shfl_xor_sync(0xFFFFFFFFU, value, distance);
#else
    using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
    return std::bit_cast<T>(
        static_cast<Bits>(host->exchange(std::bit_cast<Bits>(value), distance)));
#endif
  }

  /// Waits for the whole block, and says whether any of its threads has the flag.
  DROPCAST_DEVICE bool any_in_block(bool flag) const {
#ifdef __CUDACC__
    return __syncthreads_or(flag ? 1 : 0) != 0;
#else
    return host->any(flag);
#endif
  }

  DROPCAST_DEVICE void wait_for_block() const {
#ifdef __CUDACC__
    __syncthreads();
#else
    host->any(false);
#endif
  }

  /// PTX's `mma.m16n8k16`: adds a product of 16 x 16 and 16 x 8 numbers, which the warp holds in
  /// pairs. It needs compute capability 8.0, like the next one.
  template <Format kFormat>
  DROPCAST_DEVICE void multiply(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0,
                                uint32_t right1) const {
#ifndef __CUDACC__
    host->multiply(kFormat, sums, left, right0, right1);
#elif __CUDA_ARCH__ >= 800
#define DROPCAST_MMA(TYPES)                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPES               \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))
    if constexpr (kFormat == Format::kHalf) {
      DROPCAST_MMA("f16.f16");
    } else {
      DROPCAST_MMA("bf16.bf16");
    }
#undef DROPCAST_MMA
#endif
  }

  /// PTX's `ldmatrix.x4`: four matrices of 8 x 8 from the block's memory. Each lane names one row.
  template <bool kTransposed>
  DROPCAST_DEVICE void load_matrices(uint32_t (&words)[4], const uint16_t* row) const {
#ifndef __CUDACC__
    host->load_matrices(kTransposed, words, row);
#elif __CUDA_ARCH__ >= 800
    const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
#define DROPCAST_LDMATRIX(HOW)                                                        \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" HOW ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])       \
               : "r"(address)                                                         \
               : "memory")
    if constexpr (kTransposed) {
      DROPCAST_LDMATRIX(".trans");
    } else {
      DROPCAST_LDMATRIX("");
    }
#undef DROPCAST_LDMATRIX
#endif
  }
};
using Warp = Thread;

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace dropcast
