// The signatures of the ops that take indices.

#include <algorithm>

#include "axes/signature.h"
#include "canonical/canonical.h"
#include "model/edit.h"
#include "model/traits.h"

namespace dropcast {
namespace {

/// `index_select` and `embedding`: the axes of the indices stand in for one of the table's.
Signature lookup_signature(const Graph& graph, const Node& node) {
  const bool is_embedding = node.is("embedding");
  const int64_t n_table_axes = graph.type(node.args[0]).rank();
  const int64_t axis = is_embedding ? 0 : axis_of(node.arg("dim"), n_table_axes);
  const int64_t n_index_axes = graph.type(node.arg(is_embedding ? "indices" : "index")).rank();
  const int64_t rank = graph.type(node).rank();
  Labels table = count_labels(n_table_axes);
  for (int64_t i = axis; i < n_table_axes; ++i)
    table[i] = i == axis ? kActedOn : static_cast<int>(i + rank - n_table_axes);
  return {{table, count_labels(n_index_axes, axis)}, {count_labels(rank)}};
}

/// `index_add` and its kin, whose indices are a list of places along one axis.
Signature update_signature(const Graph& graph, const Node& node) {
  const int64_t rank = graph.type(node).rank();
  Labels labels = count_labels(rank);
  if (rank > 0) labels[axis_of(node.arg("dim"), rank)] = kActedOn;
  Signature signature{{}, {labels}};
  for (const ValueId value : node.inputs()) {
    const bool is_alike = value != node.arg("index").value && graph.types[value].rank() == rank;
    signature.inputs.push_back(is_alike ? labels : Labels(graph.types[value].rank(), kActedOn));
  }
  return signature;
}

/// `self[indices]`, with the picked values as the result. The axes of the broadcast indices come
/// where the indexed ones were if those are neighbours, and else first.
std::optional<Signature> picking_signature(const Graph& graph, const Node& node) {
  const Type& self = graph.type(node.args[0]);
  const std::vector<Operand>& indices = node.arg("indices").items;
  Shape indexed;
  int64_t n_index_axes = 0;
  for (int64_t axis = 0; axis < std::ssize(indices); ++axis) {
    const Type& index = graph.type(indices[axis]);
    if (is_flags(index)) return std::nullopt;
    if (index.is_tensor()) indexed.push_back(axis);
    n_index_axes = std::max(n_index_axes, index.rank());
  }
  if (indexed.empty()) return std::nullopt;
  const int64_t first = indexed.back() - indexed[0] < std::ssize(indexed) ? indexed[0] : 0;
  Signature signature{{Labels(self.rank(), kActedOn)},
                      {count_labels(self.rank() - std::ssize(indexed) + n_index_axes)}};
  for (int64_t axis = 0, n_kept = 0; axis < self.rank(); ++axis) {
    if (std::ranges::count(indexed, axis) > 0) continue;
    signature.inputs[0][axis] = static_cast<int>(n_kept < first ? n_kept : n_kept + n_index_axes);
    ++n_kept;
  }
  for (const int64_t axis : indexed) {
    const int64_t rank = graph.type(indices[axis]).rank();
    const Labels labels = count_labels(rank, first + n_index_axes - rank);
    const auto counted = counting_axis(weight_of(graph, indices[axis]), self.shape[axis]);
    if (counted && !find_label(signature.inputs[0], labels[*counted])) {
      signature.inputs[0][axis] = labels[*counted];
      signature.counters[signature.inputs.size()] = labels[*counted];
    }
    signature.inputs.push_back(labels);
  }
  return signature;
}

}  // namespace

std::optional<Signature> indexing_signature(const Graph& graph, const Node& node) {
  if (node.is_any({"embedding", "index_select"})) return lookup_signature(graph, node);
  if (node.is_any({"index_add", "index_copy", "index_fill", "index_reduce"}))
    return update_signature(graph, node);
  if (!node.is_any({"index", "index_put"})) return std::nullopt;
  auto signature = picking_signature(graph, node);
  if (!signature || node.is("index")) return signature;
  const Labels picked = std::exchange(signature->outputs[0], signature->inputs[0]);
  const Type& values = graph.type(node.arg("values"));
  if (values.rank() > std::ssize(picked)) return std::nullopt;
  if (values.is_tensor())
    signature->inputs.emplace_back(picked.end() - values.rank(), picked.end());
  return signature;
}

}  // namespace dropcast
