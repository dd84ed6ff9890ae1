#include "sampler/replays.h"

#include "gpu/gpu.h"

namespace dropcast {

void Replays::record(Recording& recording, const Tensors& inputs, const Work& work) {
  recording.inputs = clone(inputs);
  try {
    recording.replay = capture_graph([&] { recording.outputs = work(recording.inputs); });
  } catch (const std::exception&) {
    // The work then runs without a graph, which shows whether the fault was its own.
    recording.outputs.clear();
  }
}

Tensors Replays::run(Shape key, const Tensors& inputs, size_t n_wanted, const Work& work) {
  constexpr size_t kMostRecordings = 32;
  for (const at::Tensor& input : inputs) {
    if (input.defined()) key.insert(key.end(), input.sizes().begin(), input.sizes().end());
  }
  const auto found = recordings_.find(key);
  if (found != recordings_.end() && found->second.inputs.empty())
    record(found->second, inputs, work);
  if (found == recordings_.end() || !found->second.replay) {
    if (recordings_.size() < kMostRecordings) recordings_[key];
    // Copies are aligned as a recording's are, so the libraries choose the same kernels.
    return work(clone(inputs));
  }
  const Recording& recording = found->second;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (inputs[i].defined()) recording.inputs[i].copy_(inputs[i]);
  }
  recording.replay();
  ++n_replayed_;
  Tensors wanted = recording.outputs;
  wanted.resize(std::min(n_wanted, wanted.size()));
  return clone(wanted);
}

}  // namespace dropcast
