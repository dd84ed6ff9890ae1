#pragma once

#include <functional>

#include "plan/plan.h"
#include "sampler/moments.h"
#include "sampler/replays.h"
#include "sampler/tail_inputs.h"
#include "sampler/tiling.h"
#include "sampler/weight_bank.h"

namespace dropcast {

/// What the samples of a tile add to the statistics.
struct Features {
  at::Tensor values;       ///< [rows, samples, features]
  at::Tensor log_density;  ///< float64 [rows, samples], or undefined.
  at::Tensor saved;        ///< What is saved of each sample, if that is not the first of `values`.
};

/// What is averaged of a model's outputs, which come as [rows, samples, ...].
class Measure {
 public:
  virtual ~Measure() = default;

  /// `labels` is undefined if the rows have none.
  virtual Features features(const Tensors& outputs, const at::Tensor& labels) const = 0;
  /// What stands in for the outputs at padding, unless they are to stay.
  virtual std::optional<double> blank_output() const { return {}; }
  /// Their moments on a GPU, where the samples themselves are not wanted.
  virtual Moments moments(const Tensors& outputs, const at::Tensor& labels) const {
    const Features all = features(outputs, labels);
    return Moments::of(all.values, all.log_density);
  }
};

/// Keeps the model's outputs for one sample of a few rows, from the very tiles that compute them.
struct Tap {
  int64_t sample = 0;
  std::vector<Tensors> outputs;  ///< For each of those rows, each output as [1, ...].
};

/// Rows that have been through the shared part, on the device.
struct SharedRows {
  Tensors boundary;
  at::Tensor ids;
  at::Tensor labels;
  at::Tensor lengths;  ///< With trimming, and on the host.
  /// With a tap, and on the host: each row's place in it, or -1.
  at::Tensor slots;
  std::shared_ptr<Tap> tap;
  at::Tensor padding;  ///< As in `Batch`.
  int64_t length = 0;  ///< With trimming, that of `boundary`.
  /// Of the plan's `parts`. The rows are then only ever taken in ranges, and never picked.
  int64_t part = 0;
  std::shared_ptr<TailInputs> tail_inputs;

  int64_t size() const { return ids.size(0); }
  SharedRows take(Range rows) const {
    return {take_rows(boundary, rows),
            take_rows(ids, rows),
            take_rows(labels, rows),
            take_rows(lengths, rows),
            take_rows(slots, rows),
            tap,
            take_rows(padding, rows),
            length,
            part,
            tail_inputs};
  }
  /// `positions` are on the host.
  SharedRows pick(const at::Tensor& positions) const {
    const at::Tensor there = upload(positions, ids.device());
    return {pick_rows(boundary, there),  pick_rows(ids, there),
            pick_rows(labels, there),    pick_rows(lengths, positions),
            pick_rows(slots, positions), tap,
            pick_rows(padding, there),   length};
  }
};

/// For a measure that needs all samples at once: nothing is averaged, and the output is saved.
inline Features keep_output(const at::Tensor& output) {
  return {output.new_zeros({output.size(0), output.size(1), 1}, at::kFloat), {}, output};
}

/// `flags` of [rows, tokens], shaped to go with `values`, which have the tokens along that axis.
inline at::Tensor along_tokens(const at::Tensor& flags, const at::Tensor& values,
                               int64_t axis = 1) {
  Shape shape = with_rows(flags.size(0), Shape(values.dim() - 1, 1));
  shape[axis] = flags.size(1);
  return flags.reshape(shape);
}

struct SamplerOptions {
  at::Device device = at::kCPU;
  uint64_t seed = 0;
  uint32_t stratum = 0;  ///< As in `Tile`.
  Tiling tiling;
  /// Called when memory has run out, with the smaller sizes that are tried next.
  std::function<void(const Tiling&)> on_shrinking;
};

/// Runs a plan on one device, on the threads that ATen is set to use. It never waits for a GPU.
class Sampler {
 public:
  /// `plan` and `measure` must outlive the sampler.
  Sampler(const Plan& plan, const Measure& measure, SamplerOptions options);

  /// The boundary values of these rows. With trimming, the rows themselves.
  Tensors run_shared(const Tensors& inputs);
  /// The statistics of `samples`. If `kept` is given, which is [rows, samples, n], it gets
  /// what is saved of each sample.
  Moments run_sampled(const SharedRows& rows, Range samples, const at::Tensor& kept = {});
  /// The statistics of one pass with dropout off.
  Moments run_plain(const SharedRows& rows, const at::Tensor& kept = {});

  int64_t n_replayed_tiles() const { return replays_.n_replayed(); }
  /// Whether a value has left the range of 16 bits so far. Only this waits for a GPU, and any
  /// thread may call it.
  bool has_overflowed() const;

 private:
  /// What to draw for some rows.
  struct Order {
    Range samples;
    bool is_plain = false;
    at::Tensor kept;
  };

  /// `n_samples` is 0 for the shared part.
  template <typename Work>
  auto within_memory(int64_t n_rows, int64_t n_samples, const Work& work);
  Tensors share_in_pieces(const Tensors& inputs) const;
  Tensors share_piece(const Tensors& inputs, int64_t length) const;
  Moments run_by_length(const SharedRows& rows, const Order& order);
  Moments run_in_tiles(const SharedRows& rows, const Order& order);
  Moments run_tile(const SharedRows& rows, const Order& order);
  /// The `values` and the `log_sum` of the moments, the first `n_saved` of what is saved, then the
  /// outputs.
  Tensors measure_tile(const SharedRows& rows, const Tile& tile, int64_t n_saved) const;
  bool trims() const { return options_.tiling.trims; }
  int64_t n_workers() const;
  void run_all(int64_t n_jobs, const std::function<void(int64_t)>& job) const;

  const Plan& plan_;
  const Measure& measure_;
  SamplerOptions options_;
  Replays replays_;
  mutable WeightBank bank_;
  at::Tensor overflow_;  ///< As in `Tile`.
};

}  // namespace dropcast
