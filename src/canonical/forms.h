#pragma once

// The one form of each operation that computes. Each function appends that form and returns its
// result, or gives nothing if the node has it already or has no other.

#include "model/graph.h"

namespace dropcast {

/// For a node of which only the first result is needed. Convolutions become `convolution`, products
/// `matmul`, casts and copies `to` or nothing, and new tensors `full` or `full_like`.
std::optional<Operand> append_plain_form(Graph& graph, const Node& node);

/// Once constants are folded: a product with a matrix of weights becomes `linear`, a constant
/// without axes a number, and indexing what it amounts to.
std::optional<Operand> append_form_with_constants(Graph& graph, const Node& node);

}  // namespace dropcast
