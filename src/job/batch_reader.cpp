#include "job/batch_reader.h"

#include "gpu/fence.h"

namespace dropcast {

namespace {

int count_workers(const CompiledModel& model, const Feed& feed) {
  if (!feed.dataset) return 0;
  // A stream's rows must be asked for in order.
  if (feed.dataset->has_stream()) return 1;
  const int n_threads = model.cluster.placement().n_threads;
  const Inputs& inputs = feed.dataset->main();
  if (inputs.needs_decoding()) return model.settings.workers.value_or(std::min(n_threads, 16));
  const bool is_parallel = !model.cluster.device().is_cpu() && !inputs.is_sequential();
  return model.settings.workers.value_or(is_parallel ? std::min(n_threads, 8) : 1);
}

}  // namespace

BatchReader::BatchReader(const CompiledModel& model, const RowSource& source, PhaseTimes& times,
                         std::function<Range(int64_t)> positions)
    : source_(source),
      device_(source.feed.is_on_rank_0_alone ? at::kCPU : model.cluster.device()),
      n_workers_(count_workers(model, source.feed)),
      times_(times),
      positions_(std::move(positions)),
      workers_(n_workers_, [&model] { model.cluster.use_device_for_transfers(); }) {}

Batch BatchReader::read_to_gpu(Range positions, const Tensors& targets) const {
  const Tensors pinned = collect(targets, [](const at::Tensor& target) {
    return at::empty(target.sizes(), at::dtype(target.scalar_type()).pinned_memory(true));
  });
  const Batch batch = source_.feed.dataset->read(source_.set, positions, pinned);
  for (size_t i = 0; i < targets.size(); ++i) targets[i].copy_(pinned[i], /*non_blocking=*/true);
  Fence(device_).wait();
  return {{}, batch.row_ids, batch.labels, batch.targets};
}

BatchReader::Reading BatchReader::start(Range positions) {
  constexpr int64_t kLeastPieceBytes = 1 << 18;
  constexpr int64_t kMostPieceBytes = 4 << 20;
  Reading reading;
  int64_t n_pieces = 1;
  if (!device_.is_cpu()) {
    int64_t n_bytes = 0;
    for (const at::Tensor& input : source_.feed.examples.inputs) {
      reading.on_gpu.push_back(at::empty(with_rows(positions.size(), input.sizes().slice(1)),
                                         input.options().device(device_)));
      n_bytes += static_cast<int64_t>(reading.on_gpu.back().nbytes());
    }
    // Other streams are to write there, so this one must have done with that memory.
    Fence(device_).wait();
    n_pieces = std::min(positions.size(),
                        std::clamp<int64_t>(n_workers_, ceil_div(n_bytes, kMostPieceBytes),
                                            ceil_div(n_bytes, kLeastPieceBytes)));
  }
  for (int64_t index = 0; index < n_pieces; ++index) {
    const Range piece = positions.share(index, n_pieces);
    reading.pieces.push_back(workers_.submit(
        [this, piece, targets = take_rows(reading.on_gpu, piece.from(positions.begin))] {
          const auto timed = times_.measure(Phase::kReading);
          return targets.empty() ? source_.feed.dataset->read(source_.set, piece)
                                 : read_to_gpu(piece, targets);
        }));
  }
  return reading;
}

Batch BatchReader::take(int64_t step) {
  const int64_t n_ahead =
      device_.is_cpu() ? std::max(n_workers_, source_.feed.is_on_rank_0_alone ? 2 : 1) : 2;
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
