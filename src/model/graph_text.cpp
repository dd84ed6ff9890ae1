#include "model/graph_text.h"

#include "model/edit.h"
#include "model/frame.h"
#include "support/errors.h"

namespace dropcast {
namespace {

std::string extent_text(const Extent& extent) {
  std::vector<std::string> factors;
  if (extent.factor != 1) factors.push_back(std::to_string(extent.factor));
  if (extent.has_rows) factors.emplace_back("rows");
  if (extent.has_length) factors.emplace_back("length");
  return fmt::to_string(fmt::join(factors, "*"));
}

std::string operand_text(const Operand& operand) {
  if (operand.is_list())
    return fmt::format("[{}]", fmt::join(collect(operand.items, operand_text), ", "));
  if (operand.is_value()) return fmt::format("%{}", operand.value);
  return operand.extent ? extent_text(*operand.extent) : c10::str(operand.constant);
}

std::string site_text(const Site& site) {
  std::string text = fmt::format(" site {} {} {}", site.stream.site, site.kind_text(), site.rate);
  if (const auto& layout = site.stream.layout; layout && *layout != Layout{})
    text += fmt::format(" rows {}/{}", layout->axis, layout->before);
  return text;
}

}  // namespace

std::string to_text(const Type& type, int64_t full_length) {
  if (!type.is_tensor()) return "?";
  return dtype_text(type.dtype) + operand_text(sizes_of(type, full_length));
}

std::string call_text(const Node& node) {
  std::string text =
      fmt::format("{}({})", node.op->name, fmt::join(collect(node.args, operand_text), ", "));
  if (node.autocast) text += " autocast " + dtype_text(*node.autocast);
  if (node.site) text += site_text(*node.site);
  if (!node.body) return text;
  return fmt::format("{} {{{}}}", text,
                     fmt::join(collect(node.body->graph().nodes, call_text), "; "));
}

std::string to_text(const Graph& graph) {
  const auto values_text = [&](const std::vector<ValueId>& values) {
    const auto typed = [&](ValueId value) {
      return fmt::format("%{}: {}", value, to_text(graph.types[value], graph.full_length));
    };
    return fmt::to_string(fmt::join(collect(values, typed), ", "));
  };
  std::string text = fmt::format("inputs {}\n", values_text(graph.inputs));
  for (const auto& [value, weight] : graph.weights)
    text += fmt::format("{} = weight  # {}\n", values_text({value}), weight.name);
  for (const Node& node : graph.nodes)
    text += fmt::format("{} = {}\n", values_text(node.outputs), call_text(node));
  return text + fmt::format("return %{}\n", fmt::join(graph.outputs, ", %"));
}

}  // namespace dropcast
