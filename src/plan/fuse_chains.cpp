// Nodes that work element by element, or line by line, become chains. A chain follows one value
// from node to node, and stands where the last of them stood.

#include <set>

#include "kernels/chain.h"
#include "model/edit.h"
#include "plan/chain_op.h"
#include "plan/gpu_ops.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// Channel dropout is dropout on one number for each channel, which the value is multiplied by.
bool spell_out_channel_site(Graph& graph, const Node& node) {
  const Type type = graph.type(node);
  if (node.op != site_op() || !node.site->masks_channels() || node.autocast || type.rank() < 2 ||
      !is_gpu_dtype(type.dtype) || (type.rows && type.rows->axis > 1) ||
      type.length_on(0) != nullptr || type.length_on(1) != nullptr) {
    return false;
  }
  Type channels{type.dtype, type.shape, type.rows};
  std::fill(channels.shape.begin() + 2, channels.shape.end(), 1);
  Site site = *node.site;
  site.kind = site.kind == SiteKind::kChannel ? SiteKind::kElement : SiteKind::kAlpha;
  const auto masked = [&](double x) {
    const Operand all = graph.append(node, aten_op("full"),
                                     {sizes_of(channels), number(x), number(type.dtype)}, channels);
    Operand result = graph.append(node, site_op(), {all}, channels);
    graph.nodes.back().site = site;
    return result;
  };
  if (site.kind == SiteKind::kElement)
    return replace(graph, node, aten_op("mul.Tensor"), {node.args[0], masked(1)});
  const Operand terms = masked(0);
  const Operand factors = graph.append(node, aten_op("sub.Tensor"), {masked(1), terms}, channels);
  return replace(graph, node, aten_op("add.Tensor"),
                 {graph.append(node, aten_op("mul.Tensor"), {node.args[0], factors}, type), terms});
}

class ChainFinder {
 public:
  ChainFinder(const Graph& graph, const PlanRequest& request)
      : is_on_cpu_(request.device.is_cpu()), graph_(graph) {
    read_in_place(graph);
    links_.emplace(graph_);
  }

  Graph result() {
    std::map<const Node*, Node> chains;  // By their last nodes.
    for (const Node& node : graph_.nodes) {
      if (taken_.contains(&node) || !starts_.contains(node.output())) continue;
      Run run = start(node);
      for (const Node* next = next_reader(run); next != nullptr && extend(run, *next);)
        next = next_reader(run);
      chains.emplace(run.nodes.back(), finish(run));
    }
    return rewrite(graph_, [&](const Node& node, Graph& result) {
      if (chains.contains(&node)) result.nodes.push_back(chains.at(&node));
      return taken_.contains(&node);
    });
  }

 private:
  /// A chain so far. It has a store after each node, which is dropped if nothing else reads it.
  struct Run {
    ValueId x = kNoValue;
    std::vector<const Node*> nodes;
    PlannedSteps steps;
    std::optional<int64_t> axis;
    std::optional<Site> site;
  };

  /// The value that a chain could start the node from, if any.
  ValueId find_start(const Node& node) {
    const auto is_readable = [&](at::ScalarType dtype) {
      return is_on_cpu_ ? dtype == at::kFloat : is_gpu_dtype(dtype);
    };
    if (node.outputs.size() != 1 || node.autocast || !is_readable(graph_.type(node).dtype))
      return kNoValue;
    for (size_t i = 0; i < std::min<size_t>(node.args.size(), 2); ++i) {
      const Type& type = graph_.type(node.args[i]);
      if (!has_result_shape(node, type) || !is_readable(type.dtype) || !fits_chain(type)) continue;
      const auto steps = steps_of(graph_, node, node.args[i].value);
      if (steps && std::ranges::all_of(*steps, [&](const PlannedStep& step) {
            return !step.operand.is_value() || is_readable(graph_.type(step.operand).dtype);
          }))
        return node.args[i].value;
    }
    return kNoValue;
  }

  bool has_result_shape(const Node& node, const Type& type) const {
    return node.op == split_op() || type == graph_.type(node).with_dtype(type.dtype);
  }

  /// Lets the nodes that will be in chains read past casts to float32, and past repeats.
  void read_in_place(const Graph& given) {
    const Links links(given);
    for (size_t i = 0; i < given.nodes.size(); ++i) {
      const Node& node = given.nodes[i];
      const ValueId start = find_start(node);
      if (start == kNoValue) continue;
      std::map<ValueId, Operand> sources;
      for (const ValueId value : node.inputs()) {
        Operand source = Operand::of(value);
        if (const Node* cast = links.producer(source, {"dropcast::cast"});
            cast != nullptr && given.type(*cast).dtype == at::kFloat && !is_on_cpu_) {
          source = cast->args[0];
          watched_.insert(source.value);
        }
        if (const auto rows = unrepeated(given, links, source, given.types[start])) {
          source = *rows;
          shared_.insert(source.value);
        }
        sources[value] = source;
      }
      if (node.op == cast_op()) watched_.insert(sources.at(start).value);
      substitute(graph_.nodes[i], sources);
      starts_[node.output()] = sources.at(start).value;
    }
    graph_ = prune(graph_);
  }

  Run start(const Node& node) {
    Run run{starts_.at(node.output())};
    run.steps = {{StepKind::kLoad, Operand::of(run.x)}};
    TORCH_CHECK(extend(run, node), "no chain starts at ", node.label());
    return run;
  }

  /// The first node outside the chain that reads one of its values. The chain can't move past it.
  const Node* next_reader(const Run& run) const {
    const Node* first = nullptr;
    for (const Node* node : run.nodes) {
      for (const Node* user : links_->users(node->output())) {
        if (std::ranges::count(run.nodes, user) == 0 && (first == nullptr || user < first))
          first = user;
      }
    }
    return first;
  }

  bool extend(Run& run, const Node& node) {
    const auto is_other_value = [&](ValueId value) {
      return value != run.x && std::ranges::count(run.nodes, value, &Node::output) > 0;
    };
    if (taken_.contains(&node) || !starts_.contains(node.output()) || (run.site && node.site) ||
        std::ranges::any_of(node.inputs(), is_other_value) ||
        !has_result_shape(node, graph_.types[run.x])) {
      return false;
    }
    const auto steps = steps_of(graph_, node, run.x);
    if (!steps || run.steps.size() + steps->size() >= kMostSteps) return false;
    const bool splits = node.op == split_op();
    std::optional<int64_t> axis = run.axis;
    if (splits) axis = node.arg("axis").constant.toInt();
    if (std::ranges::any_of(*steps, takes_lines, &PlannedStep::kind))
      axis = graph_.type(node).rank() - 1;
    if (run.axis && axis != run.axis) return false;

    run.axis = axis;
    run.nodes.push_back(&node);
    taken_.insert(&node);
    if (node.site) run.site = node.site;
    if (!splits) run.x = node.output();
    run.steps.insert(run.steps.end(), steps->begin(), steps->end());
    run.steps.push_back({.kind = StepKind::kStore,
                         .operand = Operand::of(node.output()),
                         .format = splits ? static_cast<Format>(node.arg("format").constant.toInt())
                                          : format_of(graph_.type(node).dtype),
                         .is_watched = node.op == cast_op()});
    return true;
  }

  Node finish(Run run) const {
    // On its own, the CPU's plain mask is a little faster.
    if (is_on_cpu_ && run.nodes.size() == 1 && run.site &&
        !shared_.contains(run.steps[0].operand.value))
      return *run.nodes[0];
    const Type& type = graph_.type(run.steps[0].operand);
    const auto is_inside = [&](const Node* user) {
      return std::ranges::count(run.nodes, user) > 0;
    };
    std::erase_if(run.steps, [&](const PlannedStep& step) {
      return step.kind == StepKind::kStore &&
             std::ranges::count(graph_.outputs, step.operand.value) == 0 &&
             std::ranges::all_of(links_->users(step.operand.value), is_inside);
    });
    std::vector<ValueId> outputs;
    for (PlannedStep& step : run.steps) {
      if (step.kind != StepKind::kStore) {
        step.is_shared = shared_.contains(step.operand.value);
        step.is_watched = watched_.contains(step.operand.value);
        continue;
      }
      outputs.push_back(std::exchange(step.operand, {}).value);
      if (!run.axis && feeds_images(outputs.back()) && (!type.rows || type.rows->axis == 0))
        run.axis = 1;
    }
    Node node = chain_node(*run.nodes.back(), type, run.axis, run.steps, outputs);
    node.site = run.site;
    return node;
  }

  bool feeds_images(ValueId value) const {
    return std::ranges::any_of(links_->users(value), [](const Node* user) {
      return user->is_any({"dropcast::convolve", "dropcast::convolve_relu",
                           "dropcast::group_scales", "dropcast::pool_windows",
                           "dropcast::convolve_lines", "dropcast::cpu_convolution",
                           "dropcast::winograd"});
    });
  }

  bool is_on_cpu_;
  Graph graph_;  ///< Once `links_` is set, only its weights and types change.
  std::optional<Links> links_;
  std::map<ValueId, ValueId> starts_;  ///< By the results of the nodes that chains take.
  std::set<ValueId> shared_;
  std::set<ValueId> watched_;
  std::set<const Node*> taken_;
};

}  // namespace

bool fits_chain(const Type& type) {
  return type.rank() > 0 && type.rank() <= kMostAxes && type.numel() > 0 &&
         type.numel() < kMostIndex / 2;
}

Graph fuse_chains(const Graph& graph, const PlanRequest& request) {
  if (!request.device.is_cpu() && !request.kernels.has(Kernel::kChains)) return graph;
  return ChainFinder(
             rewrite(graph, [](const Node& node,
                               Graph& result) { return spell_out_channel_site(result, node); }),
             request)
      .result();
}

}  // namespace dropcast
