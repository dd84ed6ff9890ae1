// A kernel's threads on the host, with a warp's instructions as the PTX manual describes them.

#include <array>
#include <boost/context/fiber.hpp>
#include <cstdio>
#include <cstring>

#include "gpu/vectors.h"
#include "mock.h"

namespace dropcast::mock {
namespace {

constexpr int kLanes = Thread::kSize;

/// A fiber can't throw past its stack, and a GPU would hang or fault here.
void require(bool holds, const char* otherwise) {
  if (holds) return;
  std::fputs(otherwise, stderr);
  std::abort();
}

/// Stacks that are used again.
struct StackPool {
  static constexpr size_t kBytes = 1 << 16;
  size_t index;

  boost::context::stack_context allocate() const {
    thread_local std::vector<std::vector<char>> stacks;
    if (index >= stacks.size()) stacks.resize(index + 1);
    stacks[index].resize(kBytes);
    boost::context::stack_context stack;
    stack.size = kBytes;
    stack.sp = stacks[index].data() + kBytes;
    return stack;
  }
  void deallocate(boost::context::stack_context& /*stack*/) const {}
};

// NOLINTBEGIN(modernize-avoid-c-arrays): these are the kernels' types.

/// A thread runs until it makes a call, and leaves its operands. Once its warp has come that far,
/// or for a barrier its block, the instruction is carried out for all of them.
class FiberBlock final : public HostBlock {
 public:
  explicit FiberBlock(const HostLaunch& launch)
      : launch_(launch),
        lanes_(launch.shape.n_threads),
        memory_(launch.shape.n_shared_bytes / sizeof(Quad) + 1) {}

  void run(uint32_t block) {
    std::memset(memory_.data(), 0xFF, memory_.size() * sizeof(Quad));
    for (uint32_t index = 0; index < lanes_.size(); ++index) {
      lanes_[index].fiber = {
          std::allocator_arg, StackPool{index}, [=, this](boost::context::fiber&& scheduler) {
            scheduler_ = std::move(scheduler);
            launch_.kernel({block, index, static_cast<int>(index % kLanes), memory_.data(), this});
            current_->call = Call::kEnd;
            return std::move(scheduler_);
          }};
    }
    do {
      // Warps run in turn as far as they can, which shows a missing barrier.
      for (size_t first = 0; first < lanes_.size(); first += kLanes) run_warp(&lanes_[first]);
      require(std::ranges::count(lanes_, lanes_[0].call, &Lane::call) == std::ssize(lanes_),
              "some threads of a block miss a barrier\n");
      has_any_ = std::ranges::any_of(lanes_, [](const Lane& lane) { return lane.bits != 0; });
    } while (lanes_[0].call != Call::kEnd);
  }

  uint64_t exchange(uint64_t bits, int distance) override {
    current_->bits = bits;
    current_->distance = distance;
    return wait(Call::kExchange).result;
  }

  bool any(bool flag) override {
    current_->bits = flag ? 1 : 0;
    wait(Call::kBarrier);
    return has_any_;
  }

  void multiply(Format format, float (&sums)[4], const uint32_t (&left)[4], uint32_t right0,
                uint32_t right1) override {
    current_->sums = sums;
    current_->left = left;
    current_->right = {right0, right1};
    wait(format == Format::kHalf ? Call::kMultiplyHalf : Call::kMultiplyBFloat);
  }

  void load_matrices(bool is_transposed, uint32_t (&words)[4], const uint16_t* row) override {
    const auto* quad = reinterpret_cast<const Quad*>(row);
    require(reinterpret_cast<uintptr_t>(row) % sizeof(Quad) == 0 && quad >= memory_.data() &&
                quad < &memory_.back(),
            "a matrix's row is not an aligned one of the block's memory\n");
    current_->words = words;
    current_->row = row;
    wait(is_transposed ? Call::kLoadTransposed : Call::kLoad);
  }

 private:
  enum class Call : uint8_t {
    kExchange,
    kMultiplyHalf,
    kMultiplyBFloat,
    kLoad,
    kLoadTransposed,
    kBarrier,
    kEnd
  };

  struct Lane {
    boost::context::fiber fiber;
    Call call = Call::kEnd;
    uint64_t bits = 0;
    uint64_t result = 0;
    int distance = 0;
    float* sums = nullptr;
    const uint32_t* left = nullptr;
    std::array<uint32_t, 2> right{};
    uint32_t* words = nullptr;
    const uint16_t* row = nullptr;
  };

  const Lane& wait(Call call) {
    current_->call = call;
    scheduler_ = std::move(scheduler_).resume();
    return *current_;
  }

  void run_warp(Lane* warp) {
    for (;;) {
      for (current_ = warp; current_ < warp + kLanes; ++current_) {
        current_->fiber = std::move(current_->fiber).resume();
        require(current_->call == warp->call, "the lanes of a warp have parted at a call\n");
      }
      if (warp->call >= Call::kBarrier) return;
      if (warp->call == Call::kMultiplyHalf) {
        multiply_warp<Format::kHalf>(warp);
      } else if (warp->call == Call::kMultiplyBFloat) {
        multiply_warp<Format::kBFloat>(warp);
      } else if (warp->call != Call::kExchange) {
        load_warp(warp, warp->call == Call::kLoadTransposed);
      } else {
        for (int i = 0; i < kLanes; ++i) warp[i].result = warp[i ^ warp[i].distance].bits;
      }
    }
  }

  /// Lanes 8 m to 8 m + 7 name the rows of matrix m. A lane gets a pair from row `lane / 4`.
  static void load_warp(Lane* warp, bool is_transposed) {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        const auto element = [&](int column) -> uint32_t {
          return is_transposed ? warp[8 * matrix + column].row[lane / 4]
                               : warp[8 * matrix + lane / 4].row[column];
        };
        warp[lane].words[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
      }
    }
  }

  /// Of A, a lane has pairs in the rows `lane / 4` and 8 more, first from the left half. Of B it
  /// has pairs down the column `lane / 4`, and of the sums a pair in each of those two rows.
  template <Format kFormat>
  static void multiply_warp(Lane* warp) {
    float a[16][16];
    float b[16][8];
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = 0; i < 4; ++i) {
        const FloatPair pair = widen_pair<kFormat>(warp[lane].left[i]);
        float* place = &a[lane / 4 + i % 2 * 8][lane % 4 * 2 + i / 2 * 8];
        place[0] = pair.first;
        place[1] = pair.second;
      }
      for (int i = 0; i < 2; ++i) {
        const FloatPair pair = widen_pair<kFormat>(warp[lane].right[i]);
        b[lane % 4 * 2 + i * 8][lane / 4] = pair.first;
        b[lane % 4 * 2 + i * 8 + 1][lane / 4] = pair.second;
      }
    }
    for (int row = 0; row < 16; ++row) {
      float sums[8] = {};
      for (int k = 0; k < 16; ++k) {
        for (int column = 0; column < 8; ++column) sums[column] += a[row][k] * b[k][column];
      }
      for (int column = 0; column < 8; ++column)
        warp[row % 8 * 4 + column / 2].sums[row / 8 * 2 + column % 2] += sums[column];
    }
  }

  const HostLaunch& launch_;
  std::vector<Lane> lanes_;
  std::vector<Quad> memory_;
  boost::context::fiber scheduler_;
  Lane* current_ = nullptr;
  bool has_any_ = false;
};

// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace

void run_threads(const HostLaunch& launch) {
  FiberBlock fibers(launch);
  // No kernel may count on the order of its blocks.
  for (auto block = static_cast<uint32_t>(launch.n_blocks); block-- > 0;) {
    if (launch.shape.cooperates) {
      fibers.run(block);
      continue;
    }
    for (int index = 0; index < launch.shape.n_threads; ++index)
      launch.kernel({block, static_cast<uint32_t>(index), index % kLanes});
  }
}

}  // namespace dropcast::mock
