#pragma once

#include <map>
#include <string>

#include "model/graph.h"

namespace dropcast {

/// What the structure of a graph shows about its rows.
struct Verdict {
  enum Kind : uint8_t {
    kSeparate,  ///< Each row is computed on its own, and in the same way.
    kUnknown,
    kMixed,
  };
  Kind kind = kSeparate;
  size_t position = 0;  ///< Of the first node that is to blame.
};

struct LiftedGraph {
  Verdict verdict;
  /// If the rows are separate: the graph for any number of them. Its types have the rows, and its
  /// outputs have them along axis 0.
  Graph graph;
  /// Where the given graph has the rows of each output. None for one that is the same for any
  /// batch.
  std::vector<std::optional<Layout>> outputs;
  /// The same for each site, by its number. Behind a node that is to blame, it is axis 0.
  std::map<uint32_t, std::optional<Layout>> sites;
};

/// Each site's shape, by its number.
using SiteShapes = std::map<uint32_t, Shape>;
SiteShapes site_shapes(const Graph& graph);

/// Follows the rows through a canonical graph for `n_rows` of them, from the ops' signatures and
/// the graph's constants, and never from any input.
///
/// A draw whose shape is a constant may be one for each row or one for all. `other_batch`, from the
/// same model at another batch size, settles that. Without it, the draw's uses do.
LiftedGraph lift_rows(const Graph& graph, int64_t n_rows, const SiteShapes& other_batch,
                      at::Device device);

}  // namespace dropcast
