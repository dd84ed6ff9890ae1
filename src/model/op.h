#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "support/tensors.h"

namespace dropcast {

using Stack = torch::jit::Stack;

/// What the sites without rows have drawn for some samples, which run one at a time. One counter
/// serves several samples, so drawing them apart would waste most of it.
struct BlockDraws {
  Range samples;
  std::map<std::pair<uint32_t, uint64_t>, at::Tensor> by_stream;
};

/// What one run of a graph computes: `n_samples` samples of each of `n_rows` rows. They are folded
/// into one batch axis, on which the samples of a row are neighbours.
struct Tile {
  at::Device device = at::kCPU;
  int64_t n_rows = 0;
  int64_t n_samples = 1;
  int64_t first_sample = 0;
  uint64_t seed = 0;
  /// int64 [n_rows] on `device`: the rows as the generator knows them. Without it no site draws.
  at::Tensor row_ids;
  /// Dropout keeps everything, as in `eval()`.
  bool is_plain = false;
  /// The samples in a stratified block, or 0 for independent samples.
  uint32_t stratum = 0;
  /// int64 [1] on a GPU, or undefined. If set, its content stands for `first_sample`.
  at::Tensor counter;
  /// In a graph that trims padding: the length to which the rows are cut.
  int64_t length = 0;
  /// The run is the audit's reference, so ATen does what a kernel of ours would.
  bool is_reference = false;
  /// int32 [1] on a GPU, or undefined. It is set to 1 when a value is beyond its format's range.
  at::Tensor overflow;
  /// If set, a site without rows draws for all of its samples at once, and keeps them there.
  BlockDraws* block = nullptr;

  int64_t batch_size() const { return n_rows * n_samples; }
};

struct Node;

/// Something that a node calls: an ATen operator or one of our own. Immutable and thread-safe. All
/// that differs between two calls is in their nodes, so a graph is plain data.
struct Op {
  /// Replaces the arguments, which are all that the stack holds, with the results.
  using Call = std::function<void(Stack&, const Node&, const Tile&)>;

  std::string name;  ///< "conv2d" for ATen's, without the overload; "dropcast::..." for ours.
  Call call;
  std::vector<std::string> arg_names;
  std::optional<c10::OperatorHandle> handle;  ///< ATen's only.

  bool has_tag(at::Tag tag) const { return handle && handle->hasTag(tag); }
};
using OpPtr = std::shared_ptr<const Op>;

/// The ATen operator "add.Tensor" or "relu", or null if this LibTorch has none. It takes numbers
/// where its schema says Tensor, and creates its tensors on the tile's device.
OpPtr find_aten_op(const std::string& name);
OpPtr aten_op(const std::string& name);

/// For `relu_`, `relu`. Null if there is none with the same arguments.
OpPtr pure_variant(const Op& op);

/// An op named "dropcast::<name>".
OpPtr own_op(const std::string& name, std::vector<std::string> arg_names, Op::Call call);

/// An op of ours with one result. It may move from the stack.
OpPtr value_op(const std::string& name, std::vector<std::string> arg_names,
               std::function<c10::IValue(Stack&, const Node&, const Tile&)> function);

}  // namespace dropcast
