#include "model/export_nodes.h"

#include <boost/algorithm/string/split.hpp>
#include <regex>

#include "model/export_schema.h"
#include "model/model.h"
#include "model/size_ops.h"
#include "support/errors.h"

namespace dropcast {
namespace {

using nlohmann::json;

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  boost::split(parts, text, [separator](char c) { return c == separator; });
  return parts;
}

/// The stack is written as "key,path,class;key,path,class".
std::vector<Scope> read_scopes(const json& node) {
  std::vector<Scope> scopes;
  for (const std::string& entry : split(node.at("metadata").value("nn_module_stack", ""), ';')) {
    const std::vector<std::string> fields = split(entry, ',');
    if (fields.size() < 3 || fields[fields.size() - 2].empty()) continue;
    scopes.push_back({fields[fields.size() - 2], split(fields.back(), '.').back(), fields[0]});
  }
  return scopes;
}

/// Whether the traceback's last source line is a whole call of attention that passes no rate.
bool is_written_without_rate(const json& node) {
  static const std::regex call(
      R"(scaled_dot_product_attention\(([\w.]+, ?){2}[\w.]+(, ?(attn_mask|is_causal|scale|enable_gqa)=[\w.]+)*\))");
  const std::string trace = node.at("metadata").value("stack_trace", "");
  const std::string last = trace.substr(std::min(trace.rfind("File \""), trace.size()));
  const std::vector<std::string> lines = split(last, '\n');
  return lines.size() > 1 && lines[1].size() < 400 && std::regex_search(lines[1], call);
}

/// The names that arguments define, in order. An unused result has an empty one.
std::vector<std::string> defined_names(const json& arguments) {
  std::vector<std::string> names;
  for (const json& argument : arguments) {
    const Tagged entry(argument);
    if (entry.tag == "as_tensors") {
      for (const json& tensor : entry.content) names.push_back(tensor.at("name"));
    } else if (entry.content.is_object()) {
      names.push_back(entry.content.value("name", entry.content.value("as_name", "")));
    } else {
      names.emplace_back();
    }
  }
  return names;
}

/// "torch.ops.aten.add.Tensor", "_operator.mul" and the like.
OpPtr find_op(const std::string& target) {
  if (OpPtr op = find_size_op(target)) return op;
  const std::vector<std::string> parts = split(target, '.');
  OpPtr op;
  if (parts.size() == 5 && target.starts_with("torch.ops.")) {
    check_allowed(parts[2] + "::" + parts[3]);
    op = find_aten_op(parts[4] == "default" ? parts[3] : parts[3] + "." + parts[4]);
  }
  if (!op) {
    refuse("the model calls {}, which the LibTorch that dropcast was built with does not have",
           target);
  }
  return op;
}

/// The file's lists carry no reliable item type, and one number may stand for a whole list.
void fit_list(Operand& operand, const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  const auto list =
      (optional ? optional->getElementType() : argument.type())->cast<c10::ListType>();
  if (!list || operand.is_none()) return;
  if (!operand.is_list()) {
    operand = Operand::list(nullptr, std::vector<Operand>(argument.N().value_or(1), operand));
  }
  operand.item_type = list->getElementType();
  if (operand.item_type->kind() != c10::TypeKind::FloatType) return;
  for (Operand& item : operand.items) {
    if (const auto number = item.number()) item.constant = *number;
  }
}

}  // namespace

void ExportNodes::bind(const std::string& name, Operand operand) {
  names_.insert_or_assign(name, std::move(operand));
}

Operand ExportNodes::named(const json& name) const {
  const auto found = names_.find(name.get<std::string>());
  if (found == names_.end()) fail("the graph reads {} before defining it", name.dump());
  return found->second;
}

Operand ExportNodes::list(const std::string& tag, const json& items) const {
  const std::string item_tag = tag.substr(0, tag.size() - 1);
  std::vector<Operand> operands;
  for (const json& item : items) operands.push_back(operand(json{{item_tag, item}}));
  return Operand::list(c10::AnyType::get(), std::move(operands));
}

Operand ExportNodes::operand(const json& argument) const {
  const auto& [tag, content] = Tagged(argument);
  if (tag == "as_tensor") return named(content.at("name"));
  if (tag == "as_name") return named(content);
  if (tag == "as_none") return {};
  if (tag == "as_int") return Operand::literal(content.get<int64_t>());
  if (tag == "as_bool") return Operand::literal(content.get<bool>());
  if (tag == "as_string") return Operand::literal(content.get<std::string>());
  if (tag == "as_float") {  // Infinities and NaN are written as strings.
    return Operand::literal(content.is_string() ? std::stod(content.get<std::string>())
                                                : content.get<double>());
  }
  if (tag == "as_complex") {
    return Operand::literal(c10::complex<double>(content.at("real"), content.at("imag")));
  }
  if (tag == "as_scalar_type") return Operand::literal(export_dtype(content));
  if (tag == "as_memory_format") return Operand::literal(export_memory_format(content));
  if (tag == "as_device") return {};  // Every op is given the rank's device when it runs.
  if (tag == "as_layout" && content == 7) return Operand::literal(at::kStrided);
  if (content.is_array() && tag.ends_with('s')) return list(tag, content);
  if (tag.starts_with("as_sym_") || tag == "as_optional_tensor") return operand(content);
  refuse("the model has an argument of a kind that is not supported ({})", tag);
}

std::vector<Operand> ExportNodes::schema_arguments(const Op& op, const json& inputs) const {
  std::vector<Operand> args = with_defaults(op, {});
  for (const json& input : inputs) {
    if (!op.handle) {
      args.push_back(operand(input.at("arg")));
      continue;
    }
    const std::string name = input.at("name");
    const auto position = op.handle->schema().argumentIndexWithName(name);
    if (!position) refuse("aten::{} has no argument {} in this LibTorch", op.name, name);
    if (name == "pin_memory") continue;
    args[*position] = operand(input.at("arg"));
    fit_list(args[*position], op.handle->schema().arguments()[*position]);
  }
  return args;
}

void ExportNodes::read_call(const json& node, const std::string& target) {
  Node call{find_op(target), {}, {}, {}, read_scopes(node), autocast_};
  call.args = schema_arguments(*call.op, node.at("inputs"));
  call.is_written_without_rate = call.find_arg("dropout_p") && is_written_without_rate(node);
  if (call.op->handle && call.op->handle->schema().returns().empty()) {
    call.name = call.op->name;
  } else {
    for (const std::string& name : defined_names(node.at("outputs"))) {
      call.outputs.push_back(graph_.new_value());
      bind(name, Operand::of(call.outputs.back()));
      if (call.name.empty()) call.name = name;
    }
  }
  graph_.nodes.push_back(std::move(call));
}

// A block's inputs are its settings, then its graph, then that graph's arguments.
void ExportNodes::read_block(const json& node, const std::string& target) {
  const json& inputs = node.at("inputs");
  ExportNodes inner(graph_);
  inner.autocast_ = autocast_;
  size_t graph_position = 1;
  if (target.ends_with(".wrap_with_autocast")) {
    graph_position = 4;
    inner.autocast_.reset();
    if (operand(inputs.at(2).at("arg")).number() == 1) {
      inner.autocast_ = export_dtype(inputs.at(1).at("arg").at("as_scalar_type"));
    }
  } else if (!target.ends_with(".wrap_with_set_grad_enabled")) {
    refuse(
        "the model calls {}: control flow that depends on data is not supported. Compute both "
        "branches and choose with torch.where",
        target);
  }
  const json& block = inputs.at(graph_position).at("arg").at("as_graph").at("graph");
  size_t position = graph_position;
  for (const std::string& name : defined_names(block.at("inputs"))) {
    inner.bind(name, operand(inputs.at(++position).at("arg")));
  }
  inner.read(block.at("nodes"));
  position = 0;
  for (const std::string& name : defined_names(node.at("outputs"))) {
    if (!name.empty()) bind(name, inner.operand(block.at("outputs").at(position)));
    ++position;
  }
}

void ExportNodes::read(const json& nodes) {
  for (const json& node : nodes) {
    const std::string target = node.at("target");
    // These restate the example's device and sizes, and compute nothing.
    if (target.starts_with("torch.ops.aten._assert_tensor_metadata") ||
        target.starts_with("torch.ops.aten.sym_constrain_range") ||
        target.starts_with("torch.ops.profiler.")) {
      continue;
    }
    if (target.starts_with("torch.ops.higher_order.")) {
      read_block(node, target);
    } else {
      read_call(node, target);
    }
  }
}

}  // namespace dropcast
