#include "axes/signature.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <set>

#include "model/edit.h"
#include "model/traits.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

/// Labels from here on stand for axes that the result need not have.
constexpr int kInner = 1000;

/// Starts from a signature in which the op acts on every axis, and names the others.
class Labeller {
 public:
  Labeller(const Graph& graph, const Node& node) : graph_(graph), node_(node) {
    for (const ValueId value : node.inputs())
      signature_.inputs.emplace_back(graph.types[value].rank(), kActedOn);
    for (const ValueId value : node.outputs)
      signature_.outputs.emplace_back(graph.types[value].rank(), kActedOn);
  }

  std::optional<Signature> label() {
    const bool has_rule = label_by_family() || label_by_name();
    return has_rule ? std::optional(signature_) : std::nullopt;
  }

 private:
  int64_t rank() const { return std::ssize(signature_.outputs[0]); }
  int64_t input_rank(size_t input = 0) const { return std::ssize(signature_.inputs[input]); }

  /// The first `n` axes of the first input are those of each result.
  bool keep_first(int64_t n) {
    std::iota(signature_.inputs[0].begin(), signature_.inputs[0].begin() + n, 0);
    for (Labels& labels : signature_.outputs)
      std::iota(labels.begin(), labels.begin() + std::min(n, std::ssize(labels)), 0);
    return true;
  }

  /// Labels one axis of an input and of the result of the same position.
  void connect(size_t position, int64_t axis, int label) {
    signature_.inputs[position][axis] = label;
    signature_.outputs[position][axis] = label;
  }

  bool act_on(int64_t axis) {
    signature_.inputs[0][axis] = kActedOn;
    for (Labels& labels : signature_.outputs) labels[axis] = kActedOn;
    return true;
  }

  bool pointwise() {
    signature_.broadcasts = !node_.site;
    for (Labels& labels : signature_.inputs)
      labels = count_labels(std::ssize(labels), rank() - std::ssize(labels));
    for (Labels& labels : signature_.outputs) labels = count_labels(std::ssize(labels));
    for (int64_t axis = 2; node_.site && node_.site->masks_channels() && axis < rank(); ++axis)
      act_on(axis);
    return true;
  }

  /// No axes mean all of them.
  std::vector<bool> acted_axes() const {
    std::vector<bool> is_acted(input_rank());
    const char* name = node_.find_arg("dims") ? "dims" : "dim";
    const Operand given = node_.find_arg(name) ? node_.arg(name) : Operand();
    const std::vector<Operand> axes =
        given.is_list() || given.is_none() ? given.items : std::vector{given};
    if (axes.empty() || is_acted.empty()) is_acted.flip();
    for (size_t i = 0; i < axes.size() && !is_acted.empty(); ++i)
      is_acted[axis_of(axes[i], input_rank())] = true;
    return is_acted;
  }

  bool along_axes() {
    const std::vector<bool> is_acted = acted_axes();
    const std::vector<ValueId> inputs = node_.inputs();
    const Shape& shape = graph_.types[inputs[0]].shape;
    Labels all;
    Labels kept;
    for (int axis = 0; axis < input_rank(); ++axis) {
      all.push_back(is_acted[axis] ? kActedOn : axis);
      if (!is_acted[axis]) kept.push_back(axis);
    }
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (input_rank(i) != input_rank()) return false;
      // Some of these ops broadcast here, and some take a part.
      for (const int axis : kept) {
        if (graph_.types[inputs[i]].shape[axis] != shape[axis]) return false;
      }
      signature_.inputs[i] = all;
    }
    if (node_.is_any({"cumsum", "cumprod"}) && !all.empty()) {
      signature_.ordered = static_cast<int>(axis_of(node_.arg("dim"), rank()));
      return keep_first(rank());
    }
    if (node_.is("gather")) {
      signature_.inputs[1] = count_labels(rank());
      signature_.outputs[0] = count_labels(rank());
      return true;
    }
    for (Labels& labels : signature_.outputs) {
      if (labels.size() != all.size() && labels.size() != kept.size() && !kept.empty())
        return false;
      if (!kept.empty()) labels = labels.size() == all.size() ? all : kept;
    }
    return true;
  }

  /// The batch axes of `input`, which has `n_last` others, end where the result's do.
  Labels batch_labels(size_t input, int64_t n_last, int64_t n_batch) const {
    const int64_t n_own = std::max<int64_t>(input_rank(input) - n_last, 0);
    return count_labels(n_own, n_batch - n_own);
  }

  static Labels joined(Labels first, const Labels& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  bool matmul() {
    const bool has_lines = input_rank(0) > 1;
    const bool has_columns = input_rank(1) > 1;
    const int n_batch = static_cast<int>(rank()) - (has_lines ? 1 : 0) - (has_columns ? 1 : 0);
    const int column = static_cast<int>(rank()) - 1;
    signature_ = {
        {joined(batch_labels(0, 2, n_batch), has_lines ? Labels{n_batch, kInner} : Labels{kInner}),
         joined(batch_labels(1, 2, n_batch),
                has_columns ? Labels{kInner, column} : Labels{kInner})},
        {count_labels(rank())},
        true};
    return true;
  }

  bool linear() {
    if (input_rank(1) != 2 || (signature_.inputs.size() > 2 && input_rank(2) != 1)) return false;
    const int feature = static_cast<int>(rank()) - 1;
    const std::vector<Labels> all{
        joined(count_labels(feature), {kInner}), {feature, kInner}, {feature}};
    signature_ = {{all.begin(), all.begin() + std::ssize(signature_.inputs)},
                  {count_labels(rank())}};
    return true;
  }

  /// A letter is its own label. The axes of "..." count down from `kInner`.
  static Labels read_term(std::string_view term, int64_t rank) {
    const auto is_letter = [](unsigned char c) { return std::isalpha(c) != 0; };
    const int64_t n_unnamed = rank - std::ranges::count_if(term, is_letter);
    Labels labels;
    for (size_t i = 0; i < term.size(); ++i) {
      if (is_letter(term[i])) labels.push_back(term[i]);
      if (term.substr(i).starts_with("..."))
        labels = joined(labels, count_labels(n_unnamed, kInner - n_unnamed));
    }
    return labels;
  }

  bool einsum() {
    std::string_view equation = node_.arg("equation").constant.toStringView();
    const size_t arrow = equation.find("->");
    if (arrow == std::string_view::npos) return false;
    signature_.broadcasts = true;
    signature_.outputs[0] = read_term(equation.substr(arrow + 2), rank());
    equation = equation.substr(0, arrow);
    for (Labels& labels : signature_.inputs) {
      const size_t end = std::min(equation.find(','), equation.size());
      labels = read_term(equation.substr(0, end), std::ssize(labels));
      equation.remove_prefix(std::min(end + 1, equation.size()));
      // A letter twice in a term takes a diagonal.
      if (std::set(labels.begin(), labels.end()).size() != labels.size()) return false;
    }
    return true;
  }

  /// The keys have the label `kInner`. A causal mask acts on the queries, and grouping on the
  /// heads.
  bool attention() {
    const int n_batch = static_cast<int>(rank()) - 2;
    const int query = node_.number_arg("is_causal") == 1 ? kInner + 2 : n_batch;
    signature_.broadcasts = true;
    signature_.outputs[0] = joined(count_labels(n_batch), {query, kActedOn});
    signature_.inputs[0] = joined(batch_labels(0, 2, n_batch), {query, kActedOn});
    for (const size_t i : {1, 2}) {
      signature_.inputs[i] = joined(batch_labels(i, 2, n_batch), {kInner, kActedOn});
      if (node_.number_arg("enable_gqa") == 1) signature_.inputs[i].end()[-3] = kActedOn;
    }
    if (node_.number_arg("enable_gqa") == 1) signature_.outputs[0].end()[-3] = kActedOn;
    if (query != n_batch) signature_.ordered = query;
    if (signature_.inputs.size() < 4) return true;
    const Labels scores = joined(count_labels(n_batch), {query, kInner});
    signature_.inputs[3] = {scores.end() - std::min(input_rank(3), rank()), scores.end()};
    return true;
  }

  bool recurrent() {
    if (!node_.find_arg("batch_first")) return false;
    const int64_t batch = node_.number_arg("batch_first") == 1 ? 0 : 1;
    connect(0, batch, 0);
    // Each state is an input and a result.
    for (size_t state = 1; state < signature_.outputs.size(); ++state) connect(state, 1, 0);
    if (node_.number_arg("bidirectional") == 1) return true;
    connect(0, 1 - batch, 1);
    signature_.ordered = 1;
    return true;
  }

  bool pad() {
    keep_first(rank());
    const Shape amounts = node_.args[1].integers().value_or(Shape(2 * rank(), 1));
    for (int64_t i = 0; i < std::ssize(amounts); ++i) {
      if (amounts[i] != 0 || !node_.is("constant_pad_nd")) act_on(rank() - 1 - i / 2);
    }
    return true;
  }

  bool resample() {
    const size_t digit = node_.op->name.find_first_of("123");
    return digit != std::string::npos && keep_first(input_rank() - (node_.op->name[digit] - '0'));
  }

  /// `to_rows` and `from_rows`. The axis that holds the rows in the other layout is not followed.
  bool move_rows() {
    const bool is_to = node_.is("dropcast::to_rows");
    Labels& plain = is_to ? signature_.inputs[0] : signature_.outputs[0];
    plain = count_labels(std::ssize(plain));
    plain[node_.arg("axis").constant.toInt()] = kActedOn;
    (is_to ? signature_.outputs[0] : signature_.inputs[0]) = joined({kActedOn}, plain);
    return true;
  }

  bool label_by_family() {
    switch (family_of(node_)) {
      case Family::kPointwise:
        return pointwise();
      case Family::kSlice:
      case Family::kAlongAxes:
        return along_axes();
      case Family::kRecurrent:
        return recurrent();
      case Family::kResample:
        return resample();
      default:
        return false;
    }
  }

  bool label_by_name() {
    if (node_.is("expand")) return pointwise();
    if (node_.is("permute")) {
      const Shape order = *node_.args[1].integers();
      signature_ = {{count_labels(rank())}, {{order.begin(), order.end()}}};
      return true;
    }
    if (node_.is("matmul")) return matmul();
    if (node_.is("linear")) return linear();
    if (node_.is("einsum")) return einsum();
    if (node_.op == attention_op() || node_.is("scaled_dot_product_attention")) return attention();
    if (node_.is_any({"layer_norm", "rms_norm"}))
      return keep_first(rank() - std::ssize(node_.arg("normalized_shape").items));
    if (node_.is_any({"batch_norm", "prelu"})) {
      const bool has_channels =
          rank() > 1 && (node_.is("batch_norm") || graph_.type(node_.args[1]).numel() > 1);
      return keep_first(rank()) && (!has_channels || act_on(1));
    }
    if (node_.is_any({"convolution", "group_norm", "instance_norm", "dropcast::blank"}))
      return keep_first(1);
    if (node_.is_any({"grid_sampler", "dropcast::augment", "dropcast::undo"})) {
      signature_.inputs[1][0] = 0;
      return keep_first(1);
    }
    if (node_.op->name.ends_with("_cell") && node_.find_arg("hx")) {
      // The input comes first, then one state for each result.
      for (size_t i = 0; i <= signature_.outputs.size(); ++i) signature_.inputs[i][0] = 0;
      return keep_first(1);
    }
    if (node_.is_any({"tril", "triu"})) return keep_first(rank() - 2);
    if (node_.is_any({"pixel_shuffle", "pixel_unshuffle"})) return keep_first(rank() - 3);
    // On made-up values these two would look as if they worked element by element.
    if (node_.is("isin")) return keep_first(rank());
    if (node_.is("renorm")) {
      connect(0, axis_of(node_.arg("dim"), rank()), 0);
      return true;
    }
    if (node_.is("one_hot")) return keep_first(input_rank());
    if (node_.is("unfold") && input_rank() > 0)
      return keep_first(input_rank()) && act_on(axis_of(node_.arg("dimension"), input_rank()));
    if (node_.is_any({"pad", "constant_pad_nd"}) || node_.op->name.starts_with("reflection_pad") ||
        node_.op->name.starts_with("replication_pad")) {
      return pad();
    }
    return node_.is_any({"dropcast::to_rows", "dropcast::from_rows"}) && move_rows();
  }

  const Graph& graph_;
  const Node& node_;
  Signature signature_;
};

}  // namespace

bool Signature::is_parallel(int label) const {
  return label != kActedOn && label != ordered &&
         std::ranges::all_of(
             outputs, [&](const Labels& labels) { return find_label(labels, label).has_value(); });
}

std::optional<int64_t> find_label(const Labels& labels, int label) {
  const auto found = std::ranges::find(labels, label);
  return found == labels.end() ? std::nullopt : std::optional(found - labels.begin());
}

Labels count_labels(int64_t rank, int64_t first) {
  Labels labels(rank);
  std::iota(labels.begin(), labels.end(), first);
  return labels;
}

std::optional<Signature> signature_of(const Graph& graph, const Node& node) {
  if (node.inputs().empty() || !graph.type(node).is_tensor()) return std::nullopt;
  if (auto signature = indexing_signature(graph, node)) return signature;
  return Labeller(graph, node).label();
}

std::vector<Layout> follow_reshape(const Shape& from, Layout layout, int64_t count,
                                   const Shape& to) {
  // In the order of the elements, the places are `block / count` apart and repeat after `block`.
  const int64_t block =
      c10::multiply_integers(from.begin() + layout.axis, from.end()) / layout.before;
  std::vector<Layout> layouts;
  for (int64_t axis = 0; axis < std::ssize(to) && c10::multiply_integers(from) > 0; ++axis) {
    const int64_t inner = c10::multiply_integers(to.begin() + axis + 1, to.end());
    if (block / count % inner == 0 && inner * to[axis] % block == 0)
      layouts.push_back({axis, inner * to[axis] / block});
  }
  return layouts;
}

}  // namespace dropcast
