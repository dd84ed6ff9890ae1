// Stochastic depth and other dropout written by hand: a mask of zeros and ones, and a scale that
// keeps the mean. Together they are one site, so that turning it off gives `eval()`.

#include <cmath>

#include "sites/site_placer.h"

namespace dropcast {
namespace {

/// A draw and the nodes after it that make a mask of it.
struct HandMask {
  std::vector<const Node*> steps;  ///< After the draw.
  ValueId value = kNoValue;
  double keep = 0;

  void extend(const Node* step) {
    steps.push_back(step);
    value = step->output();
  }
};

std::optional<HandMask> find_mask(const Graph& graph, const Links& links, const Node& draw) {
  if (draw.is_any({"bernoulli", "bernoulli_"}) && draw.find_arg("p") && draw.arg("p").number()) {
    return HandMask{{}, draw.output(), rate_argument(draw, "p")};
  }
  if (!draw.is_any({"rand", "rand_like", "uniform_"})) return std::nullopt;
  if (draw.is("uniform_") && (draw.arg("from").number() != 0 || draw.arg("to").number() != 1)) {
    return std::nullopt;
  }
  const Node* step = links.only_user(draw.output(), {"add", "add_", "lt", "le", "gt", "ge"});
  const auto bound = step != nullptr ? number_of(graph, step->args[1]) : std::nullopt;
  if (!bound) return std::nullopt;
  HandMask mask{{step}, step->output(), step->is_any({"gt", "ge"}) ? 1 - *bound : *bound};
  if (step->is_any({"add", "add_"})) {
    const Node* floor = links.only_user(mask.value, {"floor", "floor_"});
    if (floor == nullptr || step->arg("alpha").number() != 1) return std::nullopt;
    mask.extend(floor);
  }
  return mask;
}

bool divides_by(const Graph& graph, const Node* node, double keep) {
  if (node == nullptr || !node->is_any({"div", "div_", "mul", "mul_"})) return false;
  if (node->find_arg("rounding_mode") && !node->arg("rounding_mode").is_none()) return false;
  const auto factor = number_of(graph, node->args[1]);
  return factor && std::abs((node->op->name.starts_with("div") ? *factor : 1 / *factor) - keep) <=
                       1e-6 * keep;
}

/// `mask / keep`, `x * mask / keep` or `x / keep * mask`. The last must come after the draw.
const Node* find_scale(const Graph& graph, const Links& links, const Node& draw,
                       const HandMask& mask) {
  const Node* user = links.only_user(mask.value);
  if (divides_by(graph, user, mask.keep)) return user;
  if (user == nullptr || !user->is_any({"mul", "mul_"})) return nullptr;
  const Node* after = links.only_user(user->output());
  if (divides_by(graph, after, mask.keep)) return after;
  const Node* before = links.producer(user->args[user->args[0].value == mask.value ? 1 : 0]);
  const bool is_scale = divides_by(graph, before, mask.keep) && before > &draw &&
                        links.only_user(before->output()) == user;
  return is_scale ? before : nullptr;
}

}  // namespace

bool place_depth(SitePlacer& placer, const Node& node, Graph& result) {
  const Links& links = placer.links();
  auto mask = find_mask(result, links, node);
  if (!mask || !(mask->keep > 0 && mask->keep <= 1)) return false;
  const Node* cast = links.only_user(mask->value, {"to", "_to_copy", "type_as"});
  if (cast != nullptr && cast->args[0].value == mask->value) {
    // The site's mask has the scale in it, which an integer would lose.
    const c10::IValue dtype = cast->find_arg("dtype") ? cast->arg("dtype").constant : c10::IValue();
    if (dtype.isInt() && !at::isFloatingType(dtype.toScalarType())) mask->steps.push_back(cast);
    mask->value = cast->output();
  }
  const Node* scale = find_scale(result, links, node, *mask);
  if (scale == nullptr) return false;
  for (const Node* step : mask->steps) placer.bypass(*step);
  placer.bypass(*scale);
  const Operand ones =
      node.is("rand")
          ? result.append(node, aten_op("ones"), {node.arg("size"), node.arg("dtype")})
          : result.append(node, aten_op("ones_like"),
                          {node.args[0], node.find_arg("dtype") ? node.arg("dtype") : Operand()});
  const Site site = placer.next(node, SiteKind::kByHand, 1 - mask->keep);
  return yield_result(result, node, append_site(result, node, site, ones));
}

}  // namespace dropcast
