// Linked into the tests' programs. With DROPCAST_TEST_VERIFY set, the graph is verified after each
// pass, which needs --device cpu. DROPCAST_TEST_FAULT plants one of the faults below in the plan's
// first output, for the audit to find.

#include "plan/observer.h"

#include "model/edit.h"
#include "verify.h"

namespace dropcast {
namespace {

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value == nullptr ? "" : value;
}

/// Appends a node that spoils the graph's first output, given that and its first input.
void spoil(
    Graph& graph,
    const std::function<at::Tensor(const at::Tensor&, const at::Tensor&, const Tile&)>& fault) {
  const OpPtr op = value_op("fault", {}, [fault](const Stack& args, const Node&, const Tile& tile) {
    return fault(args[0].toTensor(), args[1].toTensor(), tile);
  });
  const Operand output = Operand::of(graph.outputs[0]);
  graph.outputs[0] =
      graph.append({}, op, {output, Operand::of(graph.inputs[0])}, graph.type(output)).value;
}

void plant(std::string_view fault, std::string_view pass, Graph& graph) {
  const bool draws =
      std::ranges::any_of(graph.nodes, [](const Node& node) { return node.site.has_value(); });
  if (fault == "weights" && pass == "use_cpu_kernels" && draws) {
    // One weight of a kernel's own copy is off.
    at::Tensor& prepared = graph.weights.at(graph.nodes.back().arg("prepared").value).tensor;
    prepared = prepared.clone();
    prepared[0][0] += 0.5;
  } else if (fault == "late kernel" && pass == "use_cpu_kernels" && draws) {
    // Only large tiles show it, and only from row 1,000 on.
    spoil(graph, [](const at::Tensor& output, const at::Tensor&, const Tile& tile) {
      const at::Tensor is_late =
          tile.row_ids.repeat_interleave(tile.n_samples).unsqueeze(1) >= 1000;
      return tile.batch_size() > 16 ? output + 0.01 * is_late : output;
    });
  } else if (fault == "lifting" && pass == "lift_rows") {
    // A row with a value over 50 gets its neighbour's result.
    spoil(graph, [](const at::Tensor& output, const at::Tensor& rows, const Tile& tile) {
      return at::where(rows.amax(1, true) > 50, output.roll(tile.n_samples, 0) + 1, output);
    });
  } else if (fault == "trimming" && pass == "trim_padding") {
    // The shortest rows are taken to have no padding.
    spoil(graph, [](const at::Tensor& output, const at::Tensor&, const Tile& tile) {
      return tile.length <= 4 ? output * 1.01 : output;
    });
  }
}

const bool kIsObserving = [] {
  pass_observer = [](std::string_view pass, Graph& graph) {
    plant(variable("DROPCAST_TEST_FAULT"), pass, graph);
    if (!variable("DROPCAST_TEST_VERIFY").empty()) verify(pass, graph);
  };
  return true;
}();

}  // namespace
}  // namespace dropcast
