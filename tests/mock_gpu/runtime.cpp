// The device's memory, streams and events, as LibTorch wants them.

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "mock.h"
#include "support/environment.h"

namespace dropcast::mock {
namespace {

using Block = std::shared_ptr<void>;

/// New memory reads as NaN.
class BlockAllocator : public c10::Allocator {
 public:
  void copy_data(void* to, const void* from, size_t n_bytes) const override {
    std::memcpy(to, from, n_bytes);
  }

 protected:
  static Block new_block(size_t n_bytes, const std::function<void(void*)>& on_free) {
    return {std::memset(std::malloc(n_bytes + 1), 0xFF, n_bytes), [on_free](void* data) {
              on_free(data);
              std::free(data);
            }};
  }
  static c10::DataPtr own(const Block& block, c10::Device device) {
    return {block.get(), new Block(block), [](void* held) { delete static_cast<Block*>(held); },
            device};
  }
};

class DeviceAllocator final : public BlockAllocator {
 public:
  c10::DataPtr allocate(size_t n_bytes) override {
    static const auto limit =
        static_cast<size_t>(environment_number("MOCK_GPU_FREE_BYTES").value_or(INT64_MAX));
    TORCH_CHECK_WITH(OutOfMemoryError, n_used_ + n_bytes <= limit, "the mock GPU is out of memory");
    n_used_ += n_bytes;
    const Block block = new_block(n_bytes, [this, n_bytes](void* data) {
      n_used_ -= n_bytes;
      const std::scoped_lock lock(mutex_);
      sizes_.erase(reinterpret_cast<uintptr_t>(data));
    });
    {
      const std::scoped_lock lock(mutex_);
      sizes_[reinterpret_cast<uintptr_t>(block.get())] = n_bytes;
    }
    if (this_thread().recording != nullptr) this_thread().recording->memory.push_back(block);
    return own(block, {kType, this_thread().device});
  }

  /// The start and the size of the allocation that has the address, or zeros.
  std::pair<uintptr_t, size_t> find(uintptr_t address) {
    const std::scoped_lock lock(mutex_);
    auto found = sizes_.upper_bound(address);
    if (found == sizes_.begin()) return {};
    --found;
    return address < found->first + found->second ? std::pair<uintptr_t, size_t>(*found)
                                                  : std::pair<uintptr_t, size_t>();
  }

 private:
  std::atomic<size_t> n_used_ = 0;
  std::mutex mutex_;
  std::map<uintptr_t, size_t> sizes_;
};

class PinnedAllocator final : public BlockAllocator {
 public:
  c10::DataPtr allocate(size_t n_bytes) override {
    TORCH_CHECK(this_thread().has_chosen_device,
                "a thread pins memory before it has chosen its GPU");
    const Block block = new_block(n_bytes, [this](void* data) {
      const std::scoped_lock lock(mutex_);
      blocks_.erase(data);
    });
    const std::scoped_lock lock(mutex_);
    blocks_.insert(block.get());
    return own(block, c10::kCPU);
  }
  bool has(const void* data) {
    const std::scoped_lock lock(mutex_);
    return blocks_.contains(data);
  }

 private:
  std::mutex mutex_;
  std::set<const void*> blocks_;
};

DeviceAllocator device_allocator;
PinnedAllocator pinned_allocator;

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*index*/) const override { return true; }
  bool isPinnedPtr(const void* data) const override { return pinned_allocator.has(data); }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_allocator; }
};

struct Guard final : c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;

  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kGpus; }
  c10::Device getDevice() const override { return {kType, this_thread().device}; }
  void setDevice(c10::Device device) const override { exchangeDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { exchangeDevice(device); }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kType, std::exchange(this_thread().device, device.index())};
  }
  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override { return stream; }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    *event = new Clock::time_point(Clock::now());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Clock::time_point*>(event);
  }
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { wait_for_gpu("a fence"); }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    return std::chrono::duration<double, std::milli>(*static_cast<Clock::time_point*>(second) -
                                                     *static_cast<Clock::time_point*>(first))
        .count();
  }
};

const bool kIsRegistered = [] {
  static Hooks hooks;
  static const Guard guard;
  c10::register_privateuse1_backend("mock");
  c10::SetAllocator(kType, &device_allocator);
  at::RegisterPrivateUse1HooksInterface(&hooks);
  c10::impl::DeviceGuardImplRegistrar(kType, &guard);
  return true;
}();

}  // namespace

size_t bytes_addressed(std::span<const std::byte> arguments) {
  std::map<uintptr_t, uintptr_t> first_addresses;  // By allocation.
  size_t n_bytes = 0;
  for (; arguments.size() >= sizeof(uintptr_t); arguments = arguments.subspan(sizeof(uintptr_t))) {
    uintptr_t address = 0;
    std::memcpy(&address, arguments.data(), sizeof address);
    const auto [start, size] = device_allocator.find(address);
    if (first_addresses.try_emplace(start, address).first->second == address) n_bytes += size;
  }
  return n_bytes;
}

}  // namespace dropcast::mock
