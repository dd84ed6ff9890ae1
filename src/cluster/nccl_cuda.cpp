#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAStream.h>
#include <nccl.h>

#include <chrono>
#include <future>
#include <thread>

#include "cluster/failure.h"
#include "cluster/nccl.h"
#include "support/errors.h"
#include "support/worker.h"

namespace dropcast {
namespace {

using Clock = std::chrono::steady_clock;

/// The communicator is non-blocking, so that no NCCL call can hold the thread. Every operation is
/// queued on the calling thread's stream, behind the work that made its tensors.
///
/// Up to NCCL 2.25, aborting reads the thread-local memory of whichever thread made the last call.
/// So one thread makes all calls, and lives as long as the communicator.
class NcclTransport final : public Transport {
 public:
  NcclTransport(const Group& group, double timeout_s)
      : group_(group), timeout_(timeout_s), caller_(1, [device = c10::cuda::current_device()] {
          C10_CUDA_CHECK(cudaSetDevice(device));
        }) {
    ncclUniqueId id{};
    const ncclResult_t status = group.rank() == 0 ? ncclGetUniqueId(&id) : ncclSuccess;
    group.broadcast(&id, sizeof id);
    if (group.max(status) != ncclSuccess) fail("NCCL can't start: {}", ncclGetLastError(nullptr));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    try {
      caller_
          .submit([&] {
            settle(ncclCommInitRankConfig(&communicator_, group.size(), id, group.rank(), &config));
          })
          .get();
    } catch (const std::exception&) {
      release();
      throw;
    }
  }

  NcclTransport(const NcclTransport&) = delete;
  NcclTransport& operator=(const NcclTransport&) = delete;

  ~NcclTransport() override { release(); }

  std::string name() const override { return "nccl"; }

  void broadcast(const at::Tensor& tensor) override {
    run([&](cudaStream_t stream) {
      return ncclBroadcast(tensor.const_data_ptr(), tensor.data_ptr(), tensor.nbytes(), ncclUint8,
                           0, communicator_, stream);
    });
  }

  at::Tensor all_gather(const at::Tensor& tensor) override {
    at::Tensor all = at::empty(with_rows(group_.size(), tensor.sizes()), tensor.options());
    run([&](cudaStream_t stream) {
      return ncclAllGather(tensor.const_data_ptr(), all.data_ptr(), tensor.nbytes(), ncclUint8,
                           communicator_, stream);
    });
    return all;
  }

 private:
  /// ncclCommDestroy would wait for ranks that may have failed. Aborting waits for none, and ends a
  /// kernel that would block the stream for good. But it has been seen to hang itself.
  void release() noexcept {
    if (communicator_ == nullptr) return;
    const auto aborted = caller_.submit([this] { ncclCommAbort(communicator_); });
    if (aborted.wait_for(timeout_) == std::future_status::ready) return;
    Failure{kExitFailure, "NCCL can't be shut down. Run it again with --transport mpi"}.abort(
        group_.communicator());
  }

  template <typename Call>
  void run(const Call& call) {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    // The ranks meet on the host first. So the time-out measures the transfer and not a slow rank,
    // and no NCCL kernel spins beside compute while it waits.
    stream.synchronize();
    group_.max(0);
    const auto transfer = [&] {
      settle(call(stream.stream()));
      poll([&] { return state() == ncclSuccess && stream.query(); });
    };
    caller_.submit(transfer).get();
  }

  ncclResult_t state() const {
    ncclResult_t status = ncclSuccess;
    check(ncclCommGetAsyncError(communicator_, &status));
    check(status);
    return status;
  }

  void check(ncclResult_t status) const {
    if (status == ncclSuccess || status == ncclInProgress) return;
    fail("NCCL failed: {}. {}", ncclGetErrorString(status), ncclGetLastError(communicator_));
  }

  /// A call that is still in progress has not yet put its kernel on the stream.
  void settle(ncclResult_t status) const {
    check(status);
    poll([&] { return state() == ncclSuccess; });
  }

  template <typename IsDone>
  void poll(const IsDone& is_done) const {
    for (const auto began = Clock::now(); !is_done();) {
      const auto waited = Clock::now() - began;
      if (waited > timeout_) fail("NCCL has made no progress for {:g} s", timeout_.count());
      std::this_thread::sleep_for(waited / 16);
    }
  }

  const Group& group_;
  std::chrono::duration<double> timeout_;
  ncclComm_t communicator_ = nullptr;
  Workers caller_;
};

}  // namespace

std::string nccl_version() {
  int version = 0;
  ncclGetVersion(&version);
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::unique_ptr<Transport> make_nccl_transport(const Group& group, double timeout_s) {
  return std::make_unique<NcclTransport>(group, timeout_s);
}

}  // namespace dropcast
