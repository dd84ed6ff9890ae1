#pragma once

#include "axes/lift.h"
#include "axes/signature.h"

namespace dropcast {

/// For the nodes that may or may not give rows to values without any, by their position: where the
/// result has them.
using Choices = std::map<size_t, std::optional<Layout>>;

/// One walk of `lift_rows`, under one set of choices. The values keep their ids.
class Lifter {
 public:
  Lifter(const Graph& graph, int64_t n_rows, const SiteShapes& other_batch, const Choices& choices,
         at::Device device);

  const LiftedGraph& result() const { return result_; }
  /// What else could have been chosen at each node that had a choice.
  const std::map<size_t, std::vector<std::optional<Layout>>>& options() const { return options_; }

 private:
  using Kind = Verdict::Kind;

  void visit(const Node& node);
  Kind lift(const Node& node);
  Kind lift_without_rows(const Node& node);
  std::vector<std::optional<Layout>> list_options(const Node& node,
                                                  const Signature& signature) const;
  Kind lift_reshape(const Node& node);
  bool lift_along_rows(const Node& node);
  Kind lift_by_signature(const Node& node, const Signature& signature);
  bool lift_on_any_label(const Node& node, const Signature& signature);
  Kind lift_on_label(const Node& node, const Signature& signature, int label, int64_t before);
  Kind lift_by_probe(const Node& node);
  Kind lift_by_row(const Node& node);
  void finish();

  /// The constant's part for one row, if all rows have the same.
  at::Tensor common_part(const at::Tensor& constant, Layout layout) const;
  Type lifted_type(ValueId value, Layout layout) const;
  const std::optional<Layout>& rows_of(ValueId value) const { return graph_.types[value].rows; }

  const Graph& source_;
  int64_t n_rows_;
  const SiteShapes& other_batch_;
  const Choices& choices_;
  at::Device device_;
  size_t position_ = 0;
  // These two are for each value of the source.
  std::vector<Verdict> verdicts_;
  std::vector<bool> holds_data_;  ///< Its content depends on the input's.
  std::map<size_t, std::vector<std::optional<Layout>>> options_;
  LiftedGraph result_;
  Graph& graph_ = result_.graph;
};

}  // namespace dropcast
