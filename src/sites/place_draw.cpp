// Draws that are not part of any dropout. Each is a function of one uniform or normal number.

#include <ATen/Parallel.h>

#include <numbers>

#include "random/counts.h"
#include "sites/site_placer.h"

namespace dropcast {
namespace {

/// A uniform number has 23 bits, so more values than this would not be equally likely to 1%.
constexpr int64_t kMostIntegers = 1 << 16;

/// Takes uniform numbers, then the size and the chance of `CountWork`, all of one shape.
c10::IValue draw_counts(const Stack& args, const Node& /*node*/, const Tile& /*tile*/) {
  const at::Tensor& uniform = args[0].toTensor();
  Tensors given;
  for (const c10::IValue& arg : args) {
    if (arg.isTensor())
      given.push_back(arg.toTensor().to(at::kDouble).expand_as(uniform).contiguous());
  }
  at::Tensor counts = at::empty_like(given[0]);
  const CountWork work{given[0].const_data_ptr<double>(), given[1].const_data_ptr<double>(),
                       given.size() > 2 ? given[2].const_data_ptr<double>() : nullptr,
                       counts.data_ptr<double>()};
  if (!counts.is_cpu()) {
    if (counts.numel() > 0) counts_on_gpu(work, counts.numel());
    return counts;
  }
  at::parallel_for(0, counts.numel(), 1 << 12, [&](int64_t begin, int64_t end) {
    for (int64_t item = begin; item < end; ++item) work(Solo{}, item);
  });
  return counts;
}

c10::IValue draw_integers(const Stack& args, const Node& /*node*/, const Tile& /*tile*/) {
  const int64_t low = args[1].toInt();
  const int64_t n_values = args[2].toInt() - low;
  TORCH_CHECK(n_values > 0 && n_values <= kMostIntegers, "integers can be drawn from 1 to ",
              kMostIntegers, " values, not ", n_values,
              ". Combine several draws, or use torch.rand");
  return (args[0].toTensor().to(at::kDouble) * n_values).to(at::kLong) + low;
}

/// Appends the nodes for one draw.
class DrawBuilder {
 public:
  DrawBuilder(const Node& node, Graph& graph) : node_(node), graph_(graph) {}

  /// A tensor with the shape and the dtype of the draw.
  Operand append_template() {
    const Operand dtype = node_.find_arg("dtype") ? node_.arg("dtype") : Operand();
    if (node_.find_arg("size"))
      return apply("zeros", {node_.arg("size"),
                             node_.is("randint") && dtype.is_none() ? number(at::kLong) : dtype});
    if (node_.is("multinomial")) {
      const Operand one = apply("narrow", {node_.args[0], number(-1), number(0), number(1)});
      const Operand zeros = apply("zeros_like", {one, number(at::kLong)});
      return apply("repeat_interleave.self_int", {zeros, node_.arg("num_samples"), number(-1)});
    }
    if (node_.find_arg("self")) return apply("zeros_like", {node_.args[0], dtype});
    return apply("zeros_like", {apply("add.Tensor", {node_.args[0], node_.args[1]})});
  }

  Operand append_distribution(const std::string& kind, const Operand& draw) {
    static const OpPtr counts = value_op("counts", {"uniform", "size", "chance"}, draw_counts);
    static const OpPtr integers = value_op("integers", {"uniform", "low", "high"}, draw_integers);
    if (kind == "binomial")
      return graph_.append(node_, counts, {draw, node_.args[0], node_.args[1]});
    if (kind == "Poisson") return graph_.append(node_, counts, {draw, node_.args[0], {}});
    if (kind == "integers") {
      return graph_.append(
          node_, integers,
          {draw, argument({"low", "from"}, number(0)), argument({"high", "to"}, {})});
    }
    if (kind == "exponential") return apply("div.Tensor", {exponential(draw), node_.arg("lambd")});
    if (kind == "geometric") {
      const Operand rate = number(-std::log1p(-rate_argument(node_, "p")));
      return apply("clamp_min",
                   {apply("ceil", {apply("div.Tensor", {exponential(draw), rate})}), number(1)});
    }
    if (kind == "Cauchy") {
      const Operand angle = scaled(draw, number(std::numbers::pi), number(-std::numbers::pi / 2));
      return scaled(apply("tan", {angle}), node_.arg("sigma"), node_.arg("median"));
    }
    if (kind == "categorical") return category(draw);
    if (kind == "log-normal")
      return apply("exp", {scaled(draw, node_.arg("std"), node_.arg("mean"))});
    if (node_.find_arg("std")) return scaled(draw, node_.arg("std"), node_.arg("mean"));
    if (node_.find_arg("to")) return between(draw, node_.arg("from"), node_.arg("to"));
    if (kind == "Bernoulli") return apply("lt.Tensor", {draw, argument({"p"}, node_.args[0])});
    if (kind != "random slope") return draw;
    const Operand& self = node_.args[0];
    return apply(
        "where.self",
        {apply("gt.Scalar", {self, number(0)}), self,
         apply("mul.Tensor", {self, between(draw, node_.arg("lower"), node_.arg("upper"))})});
  }

 private:
  Operand apply(const std::string& op, std::vector<Operand> args) {
    return graph_.append(node_, aten_op(op), std::move(args));
  }
  /// The first of these that the op has.
  Operand argument(std::initializer_list<std::string_view> names, const Operand& otherwise) const {
    const auto* found = std::ranges::find_if(
        names, [&](std::string_view name) { return node_.find_arg(name).has_value(); });
    return found == names.end() ? otherwise : node_.arg(*found);
  }
  Operand scaled(const Operand& draw, const Operand& factor, const Operand& offset) {
    return apply("add.Tensor", {apply("mul.Tensor", {draw, factor}), offset});
  }
  Operand between(const Operand& draw, const Operand& low, const Operand& high) {
    return scaled(draw, apply("sub.Tensor", {high, low}), low);
  }
  Operand exponential(const Operand& draw) { return apply("neg", {apply("log", {draw})}); }

  /// Counts the running totals of the weights that lie below a share of their sum.
  Operand category(const Operand& draw) {
    const Operand totals = apply("cumsum", {node_.args[0], number(-1), number(at::kDouble)});
    const Operand share =
        apply("mul.Tensor", {draw, apply("narrow", {totals, number(-1), number(-1), number(1)})});
    const Operand is_below = apply("lt.Tensor", {apply("unsqueeze", {totals, number(-2)}),
                                                 apply("unsqueeze", {share, number(-1)})});
    return apply("sum.dim_IntList", {is_below, to_operand(Shape{-1})});
  }

  const Node& node_;
  Graph& graph_;
};

/// What the node draws, or nothing if it is not one of these.
std::string kind_of_draw(const Node& node) {
  static const std::map<std::string, std::string> kinds = {{"rand", "uniform"},
                                                           {"rand_like", "uniform"},
                                                           {"uniform", "uniform"},
                                                           {"randn", "normal"},
                                                           {"randn_like", "normal"},
                                                           {"normal", "normal"},
                                                           {"normal_functional", "normal"},
                                                           {"log_normal", "log-normal"},
                                                           {"bernoulli", "Bernoulli"},
                                                           {"randint", "integers"},
                                                           {"randint_like", "integers"},
                                                           {"random", "integers"},
                                                           {"binomial", "binomial"},
                                                           {"poisson", "Poisson"},
                                                           {"exponential", "exponential"},
                                                           {"geometric", "geometric"},
                                                           {"cauchy", "Cauchy"},
                                                           {"multinomial", "categorical"},
                                                           {"rrelu", "random slope"}};
  const std::string& name = node.op->name;
  const auto found = kinds.find(name.ends_with('_') ? name.substr(0, name.size() - 1) : name);
  if (found == kinds.end() || node.find_arg("out") || node.number_arg("training") == 0) return {};
  if (found->first == "random" && (!node.find_arg("to") || node.arg("to").is_none())) return {};
  if (node.is("multinomial") && node.number_arg("num_samples") != 1 &&
      node.number_arg("replacement") != 1)
    return {};
  return found->second;
}

}  // namespace

bool place_draw(SitePlacer& placer, const Node& node, Graph& result) {
  const std::string kind = kind_of_draw(node);
  if (kind.empty()) return false;
  const Site site = placer.next(
      node, kind.ends_with("normal") ? SiteKind::kNormal : SiteKind::kUniform, 0, false, "", kind);
  DrawBuilder builder(node, result);
  const Operand like = builder.append_template();
  const Operand value = builder.append_distribution(kind, append_site(result, node, site, like));
  return yield_result(result, node, result.append(node, aten_op("type_as"), {value, like}));
}

}  // namespace dropcast
