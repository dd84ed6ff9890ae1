#include "plan/untangle.h"

#include <algorithm>
#include <regex>

#include "plan/edit.h"

namespace dropcast {
namespace {

/// What the source line says about `drop(argument)`.
struct CallText {
  enum Form : uint8_t {
    kUnknown,
    kOnlyDropped,  ///< `y = drop(f(x))` or `return drop(x)`: the input has no further use.
    kRebinds,      ///< `x = drop(x)`
    kNamed,        ///< `y = drop(x)`
    kPassedOn,     ///< `f(drop(x))`: the next call takes the result, and nothing else can.
    kOperand,      ///< `x + drop(x)`
  };
  Form form = kUnknown;
  std::string argument;
  std::string result;
};

/// `callee` is the module's attribute, or empty for a functional call.
CallText read_call(const std::string& line, const std::string& callee) {
  const bool is_name = std::regex_match(callee, std::regex(R"([A-Za-z_]\w*)"));
  const std::regex call(R"([\w.]*\b)" + (is_name ? callee : R"(\w*drop\w*(?:\[[^\]]*\])?)") +
                        R"(\(\s*)");
  std::smatch found;
  if (line.size() > 400 || !std::regex_search(line, found, call)) return {};
  const std::string before = found.prefix();
  const std::string rest = found.suffix();
  std::smatch name;
  if (std::regex_search(rest, call) || rest.empty()) return {};
  if (!std::regex_search(rest, name, std::regex(R"(^([\w.]+)\s*(,[^()]*)?\))"))) {
    return {std::regex_search(rest, std::regex(R"(^[\w.]+\s*(\(|[-+*/@]))"))
                ? CallText::kOnlyDropped
                : CallText::kUnknown};
  }
  const std::string after = name.suffix();
  const bool is_whole = std::regex_match(after, std::regex(R"(\s*(#.*)?)"));
  if (std::smatch target;
      is_whole && std::regex_match(before, target, std::regex(R"(\s*([\w.]+)\s*=\s*)"))) {
    return {target.str(1) == name.str(1) ? CallText::kRebinds : CallText::kNamed, name.str(1),
            target.str(1)};
  }
  if (is_whole && std::regex_match(before, std::regex(R"(\s*return\s+)")))
    return {CallText::kOnlyDropped};
  const bool is_argument =
      after.starts_with(')') && std::regex_search(before, std::regex(R"(\w\]?\($)"));
  return {is_argument || after.starts_with('.') ? CallText::kPassedOn : CallText::kOperand};
}

std::set<std::string> variables_read(const std::string& line) {
  static const std::regex not_read(R"(^\s*[\w., ]+=(?!=)|#.*|\.\w+|\w+=(?!=))");
  static const std::regex word(R"(\b[A-Za-z_]\w*)");
  const std::string read = std::regex_replace(line.substr(0, 400), not_read, " ");
  std::set<std::string> names(std::sregex_token_iterator(read.begin(), read.end(), word), {});
  for (const char* name : {"return", "self", "torch", "nn", "F", "math", "None", "True", "False"})
    names.erase(name);
  return names;
}

/// One dropout node and the nodes that read its result.
class Tangle {
 public:
  Tangle(Graph& graph, size_t position)
      : graph_(graph),
        drop_(graph.nodes[position]),
        position_(position),
        depth_(drop_.scopes.size()) {
    for (size_t i = position + 1; i < graph.nodes.size(); ++i) {
      if (graph.nodes[i].is("sym_size")) continue;
      for (const ValueId value : graph.nodes[i].inputs()) {
        if (value == drop_.output()) readers_.push_back(i);
      }
    }
    for (const ValueId value : graph.outputs) {
      if (value == drop_.output()) readers_.push_back(graph.nodes.size());
    }
    // The caller is the innermost module that does more than call this dropout.
    while (depth_ > 0 && !is_inside(position - 1, depth_) && !is_inside(position + 1, depth_))
      --depth_;
  }

  /// False if some reader's value can't be told.
  bool resolve() {
    const std::string& path =
        depth_ < drop_.scopes.size() ? drop_.scopes[depth_].path : std::string();
    CallText call = read_call(line_of(position_), path.substr(path.rfind('.') + 1));
    const bool is_sequential = depth_ > 0 && drop_.scopes[depth_ - 1].type == "Sequential";
    if (is_sequential) call = {CallText::kOnlyDropped};
    if (readers_.size() < 2) return true;
    const auto outside = std::ranges::find_if(
        readers_, [&](size_t reader) { return depth_ > 0 && !stays_inside(reader, depth_); });
    const std::vector<size_t> near(readers_.begin(), outside);
    const std::vector<size_t> far(outside, readers_.end());
    const Node* source = Links(graph_).producer(drop_.args[0]);
    const bool is_callers_input =
        source == nullptr || !is_inside(source - graph_.nodes.data(), depth_);
    if (!resolve_near(call, near)) return false;
    // Outside the caller, the value is what it returned, or else what it was given.
    if (far.empty() || (near.empty() && !is_callers_input)) return true;
    if (near.empty() ||
        (!is_callers_input && (call.form == CallText::kUnknown || call.form == CallText::kNamed)))
      return false;
    if (is_callers_input || call.form >= CallText::kPassedOn)
      std::ranges::for_each(far, [&](size_t reader) { restore(reader); });
    return true;
  }

 private:
  bool is_inside(size_t position, size_t depth, const Node* like = nullptr) const {
    const auto& scopes = (like != nullptr ? *like : drop_).scopes;
    return position < graph_.nodes.size() && graph_.nodes[position].scopes.size() >= depth &&
           std::equal(scopes.begin(), scopes.begin() + static_cast<int64_t>(depth),
                      graph_.nodes[position].scopes.begin());
  }

  bool stays_inside(size_t reader, size_t depth) const {
    for (size_t i = position_; i <= reader; ++i) {
      if (!is_inside(i, depth)) return false;
    }
    return true;
  }

  /// Whether two readers belong to one call that the caller makes.
  bool share_call(size_t first, size_t second) const {
    return first < graph_.nodes.size() && graph_.nodes[first].scopes.size() > depth_ &&
           is_inside(second, depth_ + 1, &graph_.nodes[first]);
  }

  /// The caller's line that was running.
  std::string line_of(size_t position) const {
    if (position == graph_.nodes.size()) return {};
    const Node& node = graph_.nodes[position];
    return node.source_lines.size() == node.scopes.size() + 1 ? node.source_lines[depth_]
                                                              : std::string();
  }

  bool resolve_near(const CallText& call, const std::vector<size_t>& readers) {
    const auto in_first_call = [&](size_t reader) { return share_call(readers[0], reader); };
    if (call.form == CallText::kOnlyDropped || readers.size() < 2 ||
        std::ranges::all_of(readers, in_first_call))
      return true;
    if (call.form == CallText::kRebinds) {
      // `residual = x` may have come first, so a reader is safe only if x is its line's one
      // variable.
      return std::ranges::all_of(readers, [&](size_t reader) {
        return variables_read(line_of(reader)) == std::set{call.argument};
      });
    }
    if (call.form == CallText::kNamed) {
      return std::ranges::all_of(readers, [&](size_t reader) {
        const std::set<std::string> names = variables_read(line_of(reader));
        const bool names_input = names.contains(call.argument);
        if (names_input) restore(reader);
        return names_input != names.contains(call.result);
      });
    }
    if (call.form == CallText::kOperand && readers[0] == readers[1] &&
        readers[0] < graph_.nodes.size() &&
        graph_.nodes[readers[0]].is_any({"add", "add_", "mul", "mul_"})) {
      graph_.nodes[readers[0]].args[0] = drop_.args[0];
    } else if (call.form != CallText::kPassedOn || readers[0] == readers[1]) {
      return false;
    }
    for (const size_t reader : readers) {
      if (reader != readers[0] && !in_first_call(reader)) restore(reader);
    }
    return true;
  }

  void restore(size_t reader) {
    if (reader == graph_.nodes.size())
      return std::ranges::replace(graph_.outputs, drop_.output(), drop_.args[0].value), void();
    substitute(graph_.nodes[reader], {{drop_.output(), drop_.args[0]}});
  }

  Graph& graph_;
  const Node& drop_;
  size_t position_;
  size_t depth_;                 ///< The caller's place among the node's scopes; 0 for the model.
  std::vector<size_t> readers_;  ///< Positions, once for each use. Past the end for an output.
};

}  // namespace

Graph untangle_dropout(const Model& model) {
  Graph graph = model.graph;
  for (size_t i = 0; i < graph.nodes.size(); ++i) {
    Node& node = graph.nodes[i];
    if (!model.tangled_ops.contains(node.op->name) ||
        (node.arg("train").number() == 1 && node.arg("p").number() > 0) ||
        Tangle(graph, i).resolve()) {
      continue;
    }
    Op marked = *node.op;
    marked.detail = Tangled{};
    node.op = std::make_shared<const Op>(std::move(marked));
  }
  return graph;
}

}  // namespace dropcast
