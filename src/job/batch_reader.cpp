#include "job/batch_reader.h"

#include "gpu/fence.h"

namespace dropcast {

BatchReader::BatchReader(const Setup& setup, PhaseTimes& times,
                         std::function<Range(int64_t)> positions)
    : setup_(setup),
      times_(times),
      positions_(std::move(positions)),
      workers_(setup.is_leader() ? setup.n_workers() : 0, [&setup] {
        setup.use_device();
        if (!setup.device.is_cpu()) use_transfer_stream();
      }) {}

Batch BatchReader::read_to_gpu(Range positions, const Tensors& targets) const {
  const Tensors pinned = collect(targets, [](const at::Tensor& target) {
    return at::empty(target.sizes(), at::dtype(target.scalar_type()).pinned_memory(true));
  });
  const Batch batch = setup_.dataset->read(positions, pinned);
  for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(pinned[i], /*non_blocking=*/true);
  Fence(setup_.device).wait();
  return {{}, batch.row_ids, batch.labels};
}

BatchReader::Reading BatchReader::start(Range positions) {
  constexpr int64_t kLeastPieceBytes = 1 << 18;
  constexpr int64_t kMostPieceBytes = 4 << 20;
  Reading reading;
  int64_t n_pieces = 1;
  if (!setup_.device.is_cpu()) {
    int64_t n_bytes = 0;
    for (const at::Tensor& input : setup_.examples.inputs) {
      reading.on_gpu.push_back(at::empty(with_rows(positions.size(), input.sizes().slice(1)),
                                         input.options().device(setup_.device)));
      n_bytes += static_cast<int64_t>(reading.on_gpu.back().nbytes());
    }
    // Other streams are to write there, so this one must have done with that memory.
    Fence(setup_.device).wait();
    n_pieces = std::min(positions.size(),
                        std::clamp<int64_t>(setup_.n_workers(), ceil_div(n_bytes, kMostPieceBytes),
                                            ceil_div(n_bytes, kLeastPieceBytes)));
  }
  for (int64_t index = 0; index < n_pieces; ++index) {
    const Range piece = positions.share(index, n_pieces);
    reading.pieces.push_back(workers_.submit(
        [this, piece, targets = take_rows(reading.on_gpu, piece.from(positions.begin))] {
          const auto timed = times_.measure(Phase::kReading);
          return targets.empty() ? setup_.dataset->read(piece) : read_to_gpu(piece, targets);
        }));
  }
  return reading;
}

Batch BatchReader::take(int64_t step) {
  const int64_t n_ahead = setup_.device.is_cpu() ? std::max(setup_.n_workers(), 1) : 2;
  for (int64_t next = step + std::ssize(readings_);
       next < step + n_ahead && !positions_(next).empty(); ++next)
    readings_.push_back(start(positions_(next)));
  Reading reading = std::move(readings_.front());
  readings_.pop_front();
  std::vector<Tensors> pieces;
  pieces.reserve(reading.pieces.size());
  for (std::future<Batch>& piece : reading.pieces) pieces.push_back(piece.get().tensors());
  Batch batch = Batch::of(join_rows(pieces));
  if (!reading.on_gpu.empty()) batch.inputs = reading.on_gpu;
  return batch;
}

}  // namespace dropcast
