#pragma once

#include "kernels/convolution.h"
#include "model/edit.h"
#include "plan/plan.h"
#include "plan/split.h"

namespace dropcast {

// Each rewrite has a file of its name. It keeps the masks and the types, and the results to float
// rounding.

/// These make more of a lifted graph shared.
Graph fold_batch_norms(const Graph& graph);
Graph delay_sites(const Graph& graph);
Graph share_concatenations(const Graph& graph, const PlanRequest& request);
Graph share_gates(const Graph& graph, const PlanRequest& request);
/// All four, in that order.
Graph share_more(Graph graph, const PlanRequest& request);

/// These lower one part of a split graph to the device.
Graph fuse_masked_layers(const Graph& graph, const PlanRequest& request);
Graph mix_channels(const Graph& graph, const PlanRequest& request);
Graph fuse_attention(const Graph& graph, const PlanRequest& request);
Graph merge_linears(const Graph& graph, const PlanRequest& request);
Graph fuse_relus(const Graph& graph, const PlanRequest& request);
Graph scale_group_norms(const Graph& graph, const PlanRequest& request);
Graph use_gpu_kernels(const Graph& graph, const PlanRequest& request);
Graph split_products(const Graph& graph, const PlanRequest& request);
Graph lower_precision(const Graph& graph, const PlanRequest& request);
Graph keep_axes_apart(const Graph& graph, const PlanRequest& request);
Graph use_cpu_kernels(const Graph& graph, const PlanRequest& request);
Graph fuse_chains(const Graph& graph, const PlanRequest& request);
Graph stack_lines(const Graph& graph, const PlanRequest& request);
/// All that the request allows, in that order.
Graph lower(Graph graph, const PlanRequest& request);

/// Marks the values that reach the model's outputs through no further product.
std::vector<bool> find_last_layers(const Graph& graph, const PlanRequest& request);

inline bool is_gpu_dtype(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}
/// Whether a chain's 32-bit indices serve such a value.
bool fits_chain(const Type& type);

/// The shared rows that the operand repeats, if a kernel on values like `type` can read them.
std::optional<Operand> unrepeated(const Graph& graph, const Links& links, const Operand& operand,
                                  const Type& type);

/// What a frozen norm with constant weights multiplies each channel by and then adds, in float64.
std::optional<std::pair<at::Tensor, at::Tensor>> frozen_affine(const Graph& graph,
                                                               const Node& norm);

/// Whether its result is [items, channels, ...] with 1 to 3 more axes, as the kernels take it.
bool is_image_layer(const Graph& graph, const Node& node);

/// For a convolution on a GPU: its input, weight, stride, padding, dilation and groups.
std::vector<Operand> convolve_args(Graph& graph, const Node& node);

/// A layer's weight and bias, if they are constants and all is float32. A missing bias is zeros.
std::optional<std::pair<at::Tensor, at::Tensor>> constant_weights(const Graph& graph,
                                                                  const Node& layer);
/// The node as a 2D convolution with such weights, if it is one.
std::optional<Convolution> as_convolution(const Graph& graph, const Node& node);

/// The op of a lowered convolution takes these, in which `prepared` is the weight in its own form.
inline const std::vector<std::string> kConvolutionArgs = {
    "input", "prepared", "weight", "bias", "stride", "padding", "dilation", "groups", "has_relu"};
std::vector<Operand> convolution_args(Graph& graph, const Node& node, const Operand& input,
                                      const at::Tensor& prepared, const Convolution& convolution);
Convolution read_convolution(const Stack& args);

/// The weight of the layer in another form, under its name.
Operand add_weight_of(Graph& graph, const Node& layer, std::string_view form, at::Tensor tensor);

/// Calls `rule` on each node, but on one that only a ReLU reads, at that ReLU's place and with its
/// output. The rule then applies the ReLU too, if it returns true.
Graph rewrite_with_relu(const Graph& graph,
                        const std::function<bool(const Node&, bool has_relu, Graph&)>& rule);

/// As `replace`, for an op that takes in the drawing of `site`.
bool replace_with_site(Graph& graph, const Node& origin, const Site& site, OpPtr op,
                       std::vector<Operand> args);

}  // namespace dropcast
