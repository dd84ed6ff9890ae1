#include "job/batch_reader.h"

namespace dropcast {

BatchReader::BatchReader(const Setup& setup, PhaseTimes& times,
                         std::function<Range(int64_t)> positions)
    : setup_(setup),
      times_(times),
      positions_(std::move(positions)),
      workers_(setup.is_leader() ? setup.n_workers() : 0, [&setup] { setup.use_device(); }) {}

BatchReader::Reading BatchReader::start(Range positions) {
  constexpr int64_t kLeastPieceBytes = 1 << 18;
  Reading reading;
  int64_t n_pieces = 1;
  if (!setup_.device.is_cpu()) {
    int64_t n_bytes = 0;
    for (const at::Tensor& input : setup_.examples.inputs) {
      reading.pinned.push_back(at::empty(with_rows(positions.size(), input.sizes().slice(1)),
                                         input.options().pinned_memory(true)));
      n_bytes += static_cast<int64_t>(reading.pinned.back().nbytes());
    }
    n_pieces = std::min<int64_t>(
        {ceil_div(n_bytes, kLeastPieceBytes), std::max(setup_.n_workers(), 1), positions.size()});
  }
  for (int64_t index = 0; index < n_pieces; ++index) {
    const Range piece = positions.share(index, n_pieces);
    reading.pieces.push_back(workers_.submit(
        [this, piece, targets = take_rows(reading.pinned, piece.from(positions.begin))] {
          const auto timed = times_.measure(Phase::kReading);
          return setup_.dataset->read(piece, targets);
        }));
  }
  return reading;
}

Batch BatchReader::take(int64_t step) {
  const bool divides = !setup_.device.is_cpu();
  const int64_t n_ahead = divides ? 2 : std::max(setup_.n_workers(), 1);
  for (int64_t next = step + std::ssize(readings_);
       next < step + n_ahead && !positions_(next).empty(); ++next)
    readings_.push_back(start(positions_(next)));
  Reading reading = std::move(readings_.front());
  readings_.pop_front();
  if (!divides) return reading.pieces[0].get();
  std::vector<Tensors> pieces;
  for (std::future<Batch>& future : reading.pieces) {
    const Batch piece = future.get();
    pieces.push_back({piece.row_ids, piece.labels});
  }
  const Tensors joined = join_rows(pieces);
  return {reading.pinned, joined[0], joined[1]};
}

}  // namespace dropcast
