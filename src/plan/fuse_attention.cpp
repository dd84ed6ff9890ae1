// Attention becomes one kernel, also where it is written out as
// softmax(fill(query x key * scale + bias)), dropout, and a product with the values.

#include <boost/algorithm/string.hpp>
#include <set>

#include "kernels/attention.h"
#include "kernels/fused_attention.h"
#include "model/edit.h"
#include "plan/rewrites.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// `FusedAttention` with operands.
struct AttentionForm {
  Operand query, key, value, bias, flags;
  bool is_key_transposed = false;
  bool is_value_transposed = false;
  bool flags_hide = false;
  bool is_causal = false;
  double scale = 1;
  double hidden_score = -INFINITY;
  double blind_result = 0;
  std::optional<Site> site;
};

c10::IValue run_fused_attention(const Stack& args, const Node& node, const Tile& tile) {
  const auto tensor = [&](size_t i) {
    return args[i].isNone() ? at::Tensor() : args[i].toTensor();
  };
  const auto lines = [&](size_t i, size_t flag) {
    return args[flag].toBool() ? tensor(i).mT() : tensor(i);
  };
  const auto real = [&](size_t i) { return static_cast<float>(args[i].toDouble()); };
  FusedAttention attention{tensor(0),         lines(1, 5),      lines(2, 6),      tensor(3),
                           tensor(4),         args[7].toBool(), args[8].toBool(), args[9].toBool(),
                           args[10].toBool(), real(11),         real(12),         real(13)};
  if (node.site) {
    attention.stream = node.site->stream;
    attention.drop = drop_of(*node.site, tile);
  }
  attention.stream.layout = {args[14].toInt(), args[15].toInt()};
  return attend_fused(std::move(attention), tile);
}

std::optional<AttentionForm> read_fused(const Graph& graph, const Node& node) {
  if (node.op != attention_op() && !node.is("scaled_dot_product_attention")) return std::nullopt;
  AttentionForm form{node.args[0], node.args[1], node.args[2]};
  const Operand& mask = node.arg("attn_mask");
  (graph.type(mask).dtype == at::kBool ? form.flags : form.bias) = mask;
  const Operand& scale = node.arg("scale");
  const auto is_causal = node.number_arg("is_causal");
  if (!is_causal || (!scale.is_none() && !scale.number())) return std::nullopt;
  form.is_causal = *is_causal != 0;
  form.scale = scale.number().value_or(
      1 / std::sqrt(static_cast<double>(graph.type(form.query).shape.back())));
  form.site = node.site;
  return form;
}

/// A product of matrices: [..., i, k] x [..., k, j], or [..., j, k] if it `is_transposed`.
struct MatrixProduct {
  Operand left, right;
  bool is_transposed = false;
};

std::optional<MatrixProduct> read_product(const Node& node) {
  if (node.is("matmul")) return MatrixProduct{node.args[0], node.args[1]};
  if (!node.is("einsum") || node.args[1].items.size() != 2) return std::nullopt;
  std::string equation = boost::erase_all_copy(node.args[0].constant.toStringRef(), " ");
  boost::replace_all(equation, "...", ".");
  const std::string left = equation.substr(0, equation.find(','));
  if (left.size() < 3 || left.find('.', 1) != std::string::npos) return std::nullopt;
  const std::string batch = left.substr(0, left.size() - 2);
  const char i = left.end()[-2];
  const char k = left.back();
  const char j = equation.back();
  const std::string labels = left + j;
  if (std::set(labels.begin(), labels.end()).size() != labels.size() || j == '.')
    return std::nullopt;
  for (const bool is_transposed : {false, true}) {
    if (equation == fmt::format("{0},{1}{2}{3}->{1}{4}{5}", left, batch, is_transposed ? j : k,
                                is_transposed ? k : j, i, j))
      return MatrixProduct{node.args[1].items[0], node.args[1].items[1], is_transposed};
  }
  return std::nullopt;
}

/// Walks back from the product with the values, through values that nothing else reads.
class WrittenAttention {
 public:
  WrittenAttention(const Graph& graph, const Links& links) : graph_(graph), links_(links) {}

  std::optional<AttentionForm> read(const Node& node) {
    const auto mixing = read_product(node);
    if (!mixing) return std::nullopt;
    type_ = graph_.type(mixing->left);
    AttentionForm form{
        .value = mixing->right, .is_value_transposed = mixing->is_transposed, .blind_result = NAN};
    const Node* before = own_producer(mixing->left);
    if (before != nullptr && before->op == site_op() && before->site->masks_elements()) {
      form.site = before->site;
      before = own_producer(before->args[0]);
    }
    if (before == nullptr || !before->is("softmax") ||
        before->number_arg("dim") != type_.rank() - 1 || type_.rows != graph_.type(node).rows)
      return std::nullopt;
    return read_filling(before->args[0], form) ? std::optional(form) : std::nullopt;
  }

 private:
  const Node* own_producer(const Operand& operand) const {
    const Node* node = links_.producer(operand);
    return node != nullptr && !node->autocast && links_.only_user(operand.value) != nullptr &&
                   graph_.type(operand) == type_
               ? node
               : nullptr;
  }

  bool read_filling(const Operand& scores, AttentionForm& form) const {
    const Node* node = own_producer(scores);
    if (node == nullptr || !node->is_any({"masked_fill", "where"}) || node->args.size() != 3)
      return read_bias(scores, form);
    const bool is_where = node->is("where");
    form.flags = node->args[is_where ? 0 : 1];
    form.flags_hide = !is_where || number_of(graph_, node->args[1]);
    const bool fills_first = is_where && form.flags_hide;
    const auto score = number_of(graph_, node->args[fills_first ? 1 : 2]);
    if (!score || graph_.type(form.flags).dtype != at::kBool) return false;
    form.hidden_score = *score;
    return read_bias(node->args[is_where ? (fills_first ? 2 : 1) : 0], form);
  }

  bool read_bias(const Operand& scores, AttentionForm& form) const {
    const Node* node = own_producer(scores);
    if (node == nullptr || !node->is("add")) return read_scaling(scores, form);
    for (const int side : {0, 1}) {
      AttentionForm tried = form;
      tried.bias = node->args[1 - side];
      if (node->number_arg("alpha") == 1 && is_gpu_dtype(graph_.type(tried.bias).dtype) &&
          read_scaling(node->args[side], tried)) {
        form = tried;
        return true;
      }
    }
    return false;
  }

  bool read_scaling(const Operand& scores, AttentionForm& form) const {
    const Node* node = own_producer(scores);
    if (node == nullptr) return false;
    if (node->is_any({"mul", "div"}) && node->args.size() == 2) {
      const auto factor = number_of(graph_, node->args[1]);
      if (!factor) return false;
      form.scale *= node->is("mul") ? *factor : 1 / *factor;
      return read_scaling(node->args[0], form);
    }
    const auto product = read_product(*node);
    if (!product) return false;
    form.query = product->left;
    form.key = product->right;
    form.is_key_transposed = !product->is_transposed;
    return true;
  }

  const Graph& graph_;
  const Links& links_;
  Type type_;  ///< Of the scores.
};

bool fits_attention_kernel(const Graph& graph, const Type& result, const AttentionForm& form) {
  const Type& query = graph.type(form.query);
  const int64_t n_batch_axes = result.rank() - 2;
  if (!result.rows || result.rows->axis >= n_batch_axes || result.rank() > kMostAxes ||
      query.rank() != result.rank() || query.rows != result.rows || query.dtype != result.dtype ||
      !std::equal(query.shape.begin(), query.shape.end() - 1, result.shape.begin()) ||
      std::max(query.shape.back(), result.shape.back()) > kWidestHead ||
      (form.site && form.site->stream.layout != result.rows)) {
    return false;
  }
  return std::ranges::all_of(std::array{form.key, form.value}, [&](const Operand& operand) {
    const Type& type = graph.type(operand);
    // Heads that serve several can't share their axis with the rows.
    const bool has_fewer_heads = type.rank() > 2 && type.shape.end()[-3] > 1 &&
                                 type.shape.end()[-3] != query.shape.end()[-3];
    return type.rank() >= 2 && type.dtype == result.dtype && type.numel() > 0 &&
           query.numel() > 0 && !(has_fewer_heads && result.rows->axis == n_batch_axes - 1);
  });
}

/// The CPU's kernel adds a bias, so it can hide a score only behind minus infinity.
bool fuse_on_cpu(Graph& graph, const Node& node, const AttentionForm& form) {
  static const OpPtr op = value_op(
      "written_attention",
      {"query", "key", "value", "mask", "is_key_transposed", "is_value_transposed", "flags_hide",
       "scale"},
      [](const Stack& args, const Node& origin, const Tile& tile) {
        const auto lines = [&](size_t i, size_t flag) {
          return args[flag].toBool() ? args[i].toTensor().mT() : args[i].toTensor();
        };
        const c10::IValue mask = args[6].toBool() ? ~args[3].toTensor() : args[3];
        return attend({args[0], lines(1, 4), lines(2, 5), mask, 0.0, false, args[7], false},
                      origin.site->stream, drop_of(*origin.site, tile), tile, NAN);
      });
  const Type& type = graph.type(node);
  const auto is_like_result = [&](const Operand& operand) {
    const Type& own = graph.type(operand);
    return own.dtype == at::kFloat && own.rank() == type.rank() &&
           std::equal(own.shape.begin(), own.shape.end() - 2, type.shape.begin()) &&
           own.rows == type.rows;
  };
  const bool has_flags = !form.flags.is_none();
  if (!form.site || !type.rows || type.rows->axis >= type.rank() - 2 ||
      form.site->stream.layout != type.rows ||
      !std::ranges::all_of(std::array{form.query, form.key, form.value}, is_like_result) ||
      (has_flags && (!form.bias.is_none() || form.hidden_score != -INFINITY)))
    return false;
  return replace_with_site(graph, node, *form.site, op,
                           {form.query, form.key, form.value, has_flags ? form.flags : form.bias,
                            number(form.is_key_transposed), number(form.is_value_transposed),
                            number(has_flags && form.flags_hide), number(form.scale)});
}

}  // namespace

Graph fuse_attention(const Graph& graph, const PlanRequest& request) {
  static const OpPtr op =
      value_op("fused_attention",
               {"query", "key", "value", "bias", "flags", "is_key_transposed",
                "is_value_transposed", "is_bias_shared", "are_flags_shared", "flags_hide",
                "is_causal", "scale", "hidden_score", "blind_result", "rows_axis", "rows_before"},
               run_fused_attention);
  const Links links(graph);
  if (request.device.is_cpu() && request.arithmetic == Arithmetic::kFloat) {
    return rewrite(graph, [&](const Node& node, Graph& result) {
      const auto form = node.autocast ? std::nullopt : WrittenAttention(graph, links).read(node);
      return form && fuse_on_cpu(result, node, *form);
    });
  }
  if (!request.kernels.has(Kernel::kAttention)) return graph;
  return rewrite(graph, [&](const Node& node, Graph& result) {
    const Type& type = graph.type(node);
    // The kernel multiplies float32 in parts.
    if (node.autocast || !is_gpu_dtype(type.dtype) ||
        (type.dtype == at::kFloat && request.arithmetic == Arithmetic::kFloat))
      return false;
    auto form = read_fused(graph, node);
    if (!form) form = WrittenAttention(graph, links).read(node);
    if (!form || !fits_attention_kernel(graph, type, *form)) return false;
    const auto bias = unrepeated(graph, links, form->bias, type);
    const auto flags = unrepeated(graph, links, form->flags, type);
    replace(result, node, op,
            {form->query, form->key, form->value, bias.value_or(form->bias),
             flags.value_or(form->flags), number(form->is_key_transposed),
             number(form->is_value_transposed), number(bias.has_value()), number(flags.has_value()),
             number(form->flags_hide), number(form->is_causal), number(form->scale),
             number(form->hidden_score), number(form->blind_result), number(type.rows->axis),
             number(type.rows->before)});
    result.nodes.back().site = form->site;
    return true;
  });
}

}  // namespace dropcast
