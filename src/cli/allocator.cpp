#include "cli/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <malloc.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace dropcast {
namespace {

constexpr int kMappedBytes = 32 << 20;

/// LibTorch's own calls posix_memalign, and glibc can't fit such a request into the hole that an
/// equal one left, so the heap grows with every tile. This aligns within a plain block.
class CompactAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t n_bytes) override {
    constexpr size_t kAlignment = 64;
    if (n_bytes == 0) return {nullptr, nullptr, &release, c10::kCPU};
    auto* block = static_cast<char*>(std::malloc(n_bytes + kAlignment));
    TORCH_CHECK_WITH(OutOfMemoryError, block != nullptr, "can't allocate ", n_bytes, " bytes");
    // Such a block is mapped afresh each time, and large pages take far fewer faults.
    if (constexpr size_t kPage = 4096; n_bytes >= kMappedBytes)
      ::madvise(block - reinterpret_cast<uintptr_t>(block) % kPage, n_bytes, MADV_HUGEPAGE);
    char* data = block + kAlignment - reinterpret_cast<uintptr_t>(block) % kAlignment;
    data[-1] = static_cast<char>(data - block);
    return {data, data, &release, c10::kCPU};
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }
  void copy_data(void* to, const void* from, size_t n_bytes) const override {
    std::memcpy(to, from, n_bytes);
  }

 private:
  static void release(void* data) {
    if (auto* bytes = static_cast<char*>(data)) std::free(bytes - bytes[-1]);
  }
};

}  // namespace

void use_compact_allocator() {
  static CompactAllocator allocator;
  c10::SetCPUAllocator(&allocator, /*priority=*/1);
  // Tiles come and go at the same sizes. Fresh pages for each would cost more than most kernels.
  // NOLINTBEGIN(concurrency-mt-unsafe): no thread has started.
  ::mallopt(M_MMAP_THRESHOLD, kMappedBytes);
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
  ::mallopt(M_TOP_PAD, 64 << 20);
  // NOLINTEND(concurrency-mt-unsafe)
}

}  // namespace dropcast
