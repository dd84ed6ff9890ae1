#pragma once

// Nodes that move a value's rows, in a graph whose types have them.

#include "model/graph.h"

namespace dropcast {

/// The value as [rows, ...], with the shape of one row after that.
Operand append_to_rows(Graph& graph, const Node& origin, const Operand& value);

/// The inverse, into any layout.
Operand append_from_rows(Graph& graph, const Node& origin, const Operand& rows, Layout layout);

/// The value broadcast to `shape` in each row, and with the rows in `layout`. If it has none, every
/// row gets all of it.
Operand append_placed(Graph& graph, const Node& origin, const Operand& value, const Shape& shape,
                      Layout layout);

/// Appends a node that calls `node` once for each row, and gives its results as [rows, ...].
/// `source` is the graph for a single row, in which `node` has its types.
std::vector<Operand> append_by_row(Graph& graph, const Graph& source, const Node& node);

}  // namespace dropcast
