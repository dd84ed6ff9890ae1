#pragma once

#include "kernels/convolution.h"
#include "plan/split.h"

namespace dropcast {

/// What the rewrites decide by.
struct Tuning {
  const Facts& facts;
  at::Device device;
  int64_t n_samples;
  bool may_change_strides;  ///< False if the model reads memory by its strides.
  at::ScalarType product_dtype;

  /// Whether the value is one that our CPU kernels take.
  bool is_cpu_float(ValueId value) const {
    return device.is_cpu() && facts[value].is_tensor && facts[value].dtype == at::kFloat;
  }
};

// Each rewrite keeps the masks, and the results to float rounding.

// These run before the split, since they make more of the graph shared. They keep `facts` true.
Graph fold_batch_norms(const Graph& graph, Facts& facts);
Graph delay_sites(const Graph& graph, Facts& facts);
Graph share_concatenations(const Graph& graph, Facts& facts);

Graph fuse_masked_layers(const Graph& graph, const Tuning& tuning);
Graph lower_precision(const Graph& graph, const Tuning& tuning);
Graph fuse_repeats(const Graph& graph, const Tuning& tuning);
Graph use_cpu_kernels(const Graph& graph, const Tuning& tuning);
Graph reuse_memory(const Graph& graph, const Tuning& tuning);

/// Marks an op whose work for a row serves all the samples of a tile.
struct SharesWork {};

/// A layer's weight and bias, if they are constant CPU floats. A missing bias is zeros.
std::optional<std::pair<at::Tensor, at::Tensor>> constant_weights(const Graph& graph,
                                                                  const Node& layer,
                                                                  const Tuning& tuning);
/// The node as a 2D convolution with such weights, if it is one.
std::optional<Convolution> as_convolution(const Graph& graph, const Node& node,
                                          const Tuning& tuning);

/// Calls `rule` on each node, but on one that only a ReLU reads, at that ReLU's place and with its
/// output. The rule then applies the ReLU too, if it returns true.
Graph rewrite_with_relu(const Graph& graph,
                        const std::function<bool(const Node&, bool has_relu, Graph&)>& rule);

/// Each applies its rewrites in their order.
Graph share_more(Graph graph, Facts& facts);
SplitGraph rewrite_for_speed(SplitGraph parts, const Tuning& tuning);

}  // namespace dropcast
