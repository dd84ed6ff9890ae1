#include "dropcast/dropcast.h"
#include "job/job.h"
#include "job/torch_settings.h"
#include "results/folder.h"

namespace dropcast {

bool run(const Settings& settings, int communicator, const std::atomic<bool>& wants_to_stop) {
  const KeptTorchSettings kept(settings);
  const World world(MPI_Comm_f2c(communicator), std::max(1.0, settings.timeout_s));
  return run_job(world, settings, {wants_to_stop});
}

at::Tensor load(const std::filesystem::path& folder, const std::string& name) {
  read_summary(folder);
  const ArrayStore store(folder);
  return store[name].read({0, store[name].n_rows()});
}

}  // namespace dropcast
