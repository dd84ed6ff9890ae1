// Uniform, normal and Bernoulli draws that are not part of any dropout.

#include "sites/site_placer.h"

namespace dropcast {
namespace {

/// A tensor with the shape and the dtype of the draw.
Operand append_template(const Node& node, Graph& graph) {
  if (node.find_arg("size")) {
    return graph.append(node, aten_op("zeros"), {node.arg("size"), node.arg("dtype")});
  }
  if (node.find_arg("self")) {
    return graph.append(node, aten_op("zeros_like"),
                        {node.args[0], node.find_arg("dtype") ? node.arg("dtype") : Operand()});
  }
  const Operand sum =
      graph.append(node, aten_op("add.Tensor"), {node.arg("mean"), node.arg("std")});
  return graph.append(node, aten_op("zeros_like"), {sum});
}

Operand append_distribution(const Node& node, Operand draw, Graph& graph) {
  const auto apply = [&](const std::string& op, const Operand& a, const Operand& b) {
    return graph.append(node, aten_op(op), {a, b});
  };
  if (node.find_arg("std")) {
    return apply("add.Tensor", apply("mul.Tensor", draw, node.arg("std")), node.arg("mean"));
  }
  if (node.find_arg("to")) {
    const Operand width = apply("sub.Tensor", node.arg("to"), node.arg("from"));
    return apply("add.Tensor", apply("mul.Tensor", draw, width), node.arg("from"));
  }
  if (node.is_any({"bernoulli", "bernoulli_"})) {
    return apply("lt.Tensor", draw, node.find_arg("p") ? node.arg("p") : node.args[0]);
  }
  return draw;
}

}  // namespace

bool place_draw(SitePlacer& placer, const Node& node, Graph& result) {
  const bool is_normal =
      node.is_any({"randn", "randn_like", "normal", "normal_", "normal_functional"});
  const bool is_uniform =
      node.is_any({"rand", "rand_like", "uniform", "uniform_", "bernoulli", "bernoulli_"});
  if ((!is_normal && !is_uniform) || node.find_arg("out")) return false;
  const Site site = placer.next(node, is_normal ? SiteKind::kNormal : SiteKind::kUniform, 0);
  const Operand like = append_template(node, result);
  const Operand value = append_distribution(node, append_site(result, node, site, like), result);
  return yield_result(result, node, result.append(node, aten_op("type_as"), {value, like}));
}

}  // namespace dropcast
