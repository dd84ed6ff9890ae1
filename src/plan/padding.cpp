#include "plan/padding.h"

#include <charconv>

#include "axes/trim.h"
#include "model/edit.h"
#include "support/errors.h"

namespace dropcast {
namespace {

class PaddingFinder {
 public:
  PaddingFinder(const Graph& graph, const std::vector<std::string>& names, const Shape& output_row)
      : graph_(graph), names_(names), output_row_(output_row) {
    for (size_t i = 0; i < graph.inputs.size() && !output_row.empty(); ++i) {
      const Shape& shape = graph.types[graph.inputs[i]].shape;
      if (shape.size() >= 2 && shape[1] == output_row[0]) sequences_.push_back(i);
      if (shape.size() == 2 && shape[1] == output_row[0]) markers_.push_back(i);
    }
  }

  Padding as_asked(const std::string& asked) const {
    const size_t sign = std::min(asked.rfind('='), asked.size());
    const std::optional<size_t> input = marker_named(asked.substr(0, sign));
    double value = 0;
    const char* end = asked.data() + asked.size();
    if (input && sign + 1 < asked.size() &&
        std::from_chars(asked.data() + sign + 1, end, value).ptr == end)
      return {*input, value};
    refuse(
        "--padding takes none, or INPUT=VALUE for an input with a number for each of the output's "
        "tokens. Those are: {}",
        some_names(collect(markers_, [&](size_t i) { return names_[i]; })));
  }

  PaddingFinding find(bool is_lifted) const {
    if (markers_.empty()) return {};
    const auto trimmed = is_lifted ? trim_padding(graph_, true) : std::nullopt;
    const bool has_tokens = trimmed && std::ranges::count(trimmed->trimming.outputs, 0) > 0;
    const bool is_followed = trimmed && trimmed->trimming.full_length == output_row_[0];
    if (!has_tokens && is_followed) return {};
    if (!has_tokens && output_row_.size() < 2)
      return {std::nullopt, marker_named("attention_mask") ? "attention_mask=0" : "", true};
    // Transformers' names say which sequence a mask is of.
    if (const auto decoder = marker_named("decoder_input_ids")) {
      const auto mask = marker_named("decoder_attention_mask");
      return {mask ? Padding{*mask, 0} : declared_for(*decoder)};
    }
    if (const auto mask = marker_named("attention_mask")) return {Padding{*mask, 0}};
    // Of several sequences, the output may follow another than the marker does.
    if (has_tokens && sequences_.size() == (is_embedded(trimmed->trimming.marker) ? 1 : 2))
      return {Padding{trimmed->trimming.marker, trimmed->trimming.padding}};
    if (const auto declared = declared_for(markers_[0]); declared && sequences_.size() == 1)
      return {declared};
    return {std::nullopt, suspect()};
  }

 private:
  std::optional<size_t> marker_named(const std::string& name) const {
    const auto found = std::ranges::find_if(markers_, [&](size_t i) { return names_[i] == name; });
    return found == markers_.end() ? std::nullopt : std::optional(*found);
  }

  const Node* embedding_of(size_t input) const {
    const auto found = std::ranges::find_if(graph_.nodes, [&](const Node& node) {
      return node.is("embedding") && node.args[1].value == graph_.inputs[input];
    });
    return found == graph_.nodes.end() ? nullptr : &*found;
  }

  bool is_embedded(size_t input) const { return embedding_of(input) != nullptr; }

  /// An embedding's `padding_idx` may begin a sequence too.
  std::optional<Padding> declared_for(size_t input) const {
    const double index =
        is_embedded(input) ? embedding_of(input)->number_arg("padding_idx").value_or(-1) : -1;
    return index < 0 ? std::nullopt : std::optional(Padding{input, index, true});
  }

  std::string suspect() const {
    for (const size_t i : markers_) {
      const at::ScalarType dtype = graph_.types[graph_.inputs[i]].dtype;
      if (dtype == at::kBool || names_[i].find("mask") != std::string::npos)
        return names_[i] + "=0";
      if (const auto declared = declared_for(i))
        return fmt::format("{}={}", names_[i], declared->value);
      for (const Node& node : graph_.nodes) {
        if (!at::isFloatingType(dtype) && node.is_any({"eq", "ne", "gt"}) &&
            node.args[0].value == graph_.inputs[i] && node.args[1].number())
          return fmt::format("{}={}", names_[i], node.args[1].number().value_or(0));
      }
    }
    return {};
  }

  const Graph& graph_;
  const std::vector<std::string>& names_;
  const Shape& output_row_;
  std::vector<size_t> sequences_;  ///< The inputs that are as long as the output.
  std::vector<size_t> markers_;    ///< Those of them with one number at each place.
};

}  // namespace

at::Tensor Padding::flags(const Tensors& inputs) const {
  const at::Tensor is_marked = inputs[input] == value;
  return is_at_end ? (~is_marked).flip(1).cumsum(1).flip(1) == 0 : is_marked;
}

void PaddingFinding::require_certain() const {
  if (suspect.empty()) return;
  refuse(
      "the model's output has a place for each token, and its graph does not show which are "
      "padding. Say what marks them, as perhaps --padding {}, or give --padding none",
      suspect);
}

PaddingFinding find_padding(const Graph& graph, bool is_lifted,
                            const std::vector<std::string>& names, const Shape& output_row,
                            const std::string& asked) {
  if (asked == "none") return {};
  const PaddingFinder finder(graph, names, output_row);
  return asked == "auto" ? finder.find(is_lifted) : PaddingFinding{finder.as_asked(asked)};
}

}  // namespace dropcast
