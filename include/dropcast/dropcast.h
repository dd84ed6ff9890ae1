#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <filesystem>
#include <string>

#include "dropcast/error.h"
#include "dropcast/settings.h"

namespace dropcast {

/// Does what `dropcast run` does, on the ranks of a communicator. Collective.
///
/// Pass `MPI_Comm_c2f(communicator)`, which keeps MPI out of this header. MPI must have been
/// started with `MPI_THREAD_MULTIPLE`. Returns false if `wants_to_stop` was set on some rank, which
/// leaves a checkpoint. An error before or after sampling is thrown on every rank, as an
/// `InputError` if the cause is the input. One during sampling ends the processes, unless there is
/// only one. LibTorch's thread count, flags and current GPU are as before when it returns.
bool run(const Settings& settings, int communicator,
         const std::atomic<bool>& wants_to_stop = std::atomic<bool>());

/// One array of finished results, such as "mean".
at::Tensor load(const std::filesystem::path& folder, const std::string& name);

/// An input that is in memory. Only rank 0 and the other leaders of row groups read it.
inline NamedPath input(const at::Tensor& rows, std::string name = {}) {
  return {std::move(name), "<tensor>", std::make_shared<const at::Tensor>(rows)};
}

}  // namespace dropcast
