#include "model/script_recorder.h"

#include <algorithm>
#include <set>

#include "model/model.h"
#include "support/errors.h"

namespace dropcast {
namespace {

bool mentions_tensor(const c10::TypePtr& type) {
  return type->kind() == c10::TypeKind::TensorType ||
         std::ranges::any_of(type->containedTypes(), mentions_tensor);
}

bool has_tensor(const std::vector<c10::Argument>& arguments) {
  return std::ranges::any_of(arguments,
                             [](const auto& entry) { return mentions_tensor(entry.type()); });
}

/// What a program may ask about a tensor without looking at its numbers.
bool reads_only_metadata(const std::string& name) {
  static const std::set<std::string> names = {
      "size",       "sym_size",       "shape",  "dim",    "numel", "sym_numel",    "len",
      "stride",     "dtype",          "device", "layout", "type",  "element_size", "requires_grad",
      "get_device", "storage_offset", "format"};
  return names.contains(name) || (name.starts_with("is_") && name != "is_nonzero");
}

/// The dispatcher's operator for a schema, which for some is TorchScript's own spelling of one.
OpPtr dispatcher_op(const c10::FunctionSchema& schema, const std::string& name, Stack& stack) {
  const std::string& overload = schema.overload_name();
  if (!schema.name().starts_with("aten::") || !has_tensor(schema.returns())) return nullptr;
  if (name == "copy_") {
    stack.resize(3, false);
    return aten_op("copy_");
  }
  if (overload.ends_with("hacked_twin")) {
    c10::impl::GenericList indices(c10::OptionalType::ofTensor());
    for (const c10::IValue& index : stack.at(1).toListRef()) indices.push_back(index);
    stack[1] = indices;
    return find_aten_op(overload == "hacked_twin" ? name : name + ".Tensor");
  }
  if (name == "split" && overload.empty() && stack.at(1).isList())
    return aten_op("split_with_sizes");
  const auto handle = c10::Dispatcher::singleton().findOp(schema.operator_name());
  if (!handle || !handle->hasSchema()) return nullptr;
  return find_aten_op(overload.empty() ? name : name + "." + overload);
}

}  // namespace

const ScriptRecorder::Known* ScriptRecorder::find(const at::Tensor& tensor) const {
  const auto found = known_.find(tensor.unsafeGetTensorImpl());
  return found == known_.end() ? nullptr : &found->second;
}

ValueId ScriptRecorder::bind(const at::Tensor& tensor, bool on_data) {
  const ValueId value = graph_.new_value();
  if (!tensor.defined()) return value;
  known_.insert_or_assign(tensor.unsafeGetTensorImpl(),
                          Known{decltype(Known::tensor)(tensor.getIntrusivePtr()), value, on_data});
  return value;
}

void ScriptRecorder::add_input(const at::Tensor& tensor) {
  graph_.inputs.push_back(bind(tensor, true));
}

void ScriptRecorder::add_weight(const std::string& name, const at::Tensor& tensor) {
  if (tensor.defined() && find(tensor) == nullptr)
    graph_.weights[bind(tensor, false)] = {name, tensor.detach()};
}

Operand ScriptRecorder::operand(const c10::IValue& value) {
  if (value.isList()) {
    std::vector<Operand> items;
    for (const c10::IValue& item : value.toListRef()) items.push_back(operand(item));
    return Operand::list(value.toList().elementType(), std::move(items));
  }
  if (!value.isTensor()) return Operand::literal(value);
  if (!value.toTensor().defined()) return {};
  if (value.toTensor().unsafeGetTensorImpl()->is_wrapped_number()) return Operand::literal(value);
  add_weight("constant", value.toTensor());
  return Operand::of(find(value.toTensor())->value);
}

bool ScriptRecorder::is_on_data(const c10::IValue& value) const {
  if (value.isList()) {
    return std::ranges::any_of(value.toListRef(),
                               [&](const auto& item) { return is_on_data(item); });
  }
  const Known* known = value.isTensor() ? find(value.toTensor()) : nullptr;
  return known != nullptr && known->on_data;
}

Node ScriptRecorder::start_node(OpPtr op, const std::string& name, const Stack& arguments,
                                const std::vector<Scope>& scopes) {
  const int number = n_named_[name]++;
  Node node{std::move(op), {}, {}, number == 0 ? name : fmt::format("{}_{}", name, number), scopes};
  for (const c10::IValue& argument : arguments) node.args.push_back(operand(argument));
  return node;
}

void ScriptRecorder::record(Node node, Stack& stack) {
  const auto& handle = node.op->handle;
  const bool writes = handle && handle->schema().is_mutable();
  const bool on_data =
      (handle && handle->hasTag(at::Tag::nondeterministic_seeded)) ||
      std::ranges::any_of(stack, [&](const auto& value) { return is_on_data(value); });
  // Whatever shares memory with a tensor that data is written to now depends on the data too.
  if (writes && on_data && stack[0].isTensor()) {
    for (auto& [address, known] : known_) {
      const auto tensor = known.tensor.lock();
      known.on_data |= tensor && tensor->has_storage() &&
                       tensor->storage().is_alias_of(stack[0].toTensor().storage());
    }
  }
  // The run must leave the weights as they are. Planning refuses the write, or drops it.
  const bool writes_weight = writes && graph_.weights.contains(node.args[0].value);
  if (writes_weight) stack[0] = stack[0].toTensor().clone();
  if (node.op->name.find("_norm") != std::string::npos && node.find_arg("running_mean")) {
    for (const char* name : {"running_mean", "running_var"}) {
      c10::IValue& statistic = stack[*node.find_arg(name)];
      if (statistic.isTensor() && statistic.toTensor().defined())
        statistic = statistic.toTensor().clone();
    }
  }
  try {
    node.op->call(stack, node, {device_, 0});
  } catch (const c10::Error& error) {
    refuse("the model fails at {}: {}", node.label(), error.msg());
  }
  // An op may hand back its argument, as dropout does in eval mode. The two must stay distinct.
  const auto define = [&](const c10::IValue& result) -> c10::IValue {
    at::Tensor tensor = result.isTensor() ? result.toTensor() : at::Tensor();
    if (!writes && tensor.defined() && find(tensor) != nullptr) tensor = tensor.alias();
    node.outputs.push_back(bind(tensor, on_data));
    return result.isTensor() ? tensor : result;
  };
  for (c10::IValue& result : stack) {
    if (!result.isList()) result = define(result);
    for (size_t i = 0; result.isList() && i < result.toListRef().size(); ++i) {
      result.toList().set(i, define(result.toListRef()[i]));
    }
  }
  graph_.nodes.push_back(std::move(node));
}

void ScriptRecorder::call(const torch::jit::Node& source, Stack& stack,
                          const std::vector<Scope>& scopes) {
  const std::string name = source.kind().toUnqualString();
  check_allowed(source.kind().toQualString());
  if (source.maybeOperator() == nullptr) {
    refuse("the model uses {}, which is not supported. Save it with dropcast.export",
           source.kind().toQualString());
  }
  const c10::FunctionSchema* schema = source.maybeSchema();
  if (schema != nullptr) {
    if (OpPtr op = dispatcher_op(*schema, name, stack))
      return record(start_node(op, name, stack, scopes), stack);
  }
  const bool on_data =
      schema != nullptr && has_tensor(schema->arguments()) &&
      std::ranges::any_of(stack, [&](const auto& value) { return is_on_data(value); });
  const bool is_container_op = !stack.empty() && (stack[0].isList() || stack[0].isGenericDict()) &&
                               name != "eq" && name != "ne" && name != "__contains__";
  torch::jit::Operation operation = source.getOperation();
  const bool makes_tensor = schema != nullptr && has_tensor(schema->returns()) && !is_container_op;
  if (schema != nullptr && schema->is_vararg() && name != "tolist") {
    stack.emplace_back(static_cast<int64_t>(stack.size()));
  }
  if (on_data && makes_tensor && !schema->is_mutable()) {
    const auto run = [operation](Stack& args, const Node&, const Tile&) {
      auto callable = operation;
      callable(args);
    };
    return record(start_node(own_op("script_" + name, {}, run), name, stack, scopes), stack);
  }
  if ((on_data || (name == "tolist" && is_on_data(stack[0]))) && !is_container_op &&
      !reads_only_metadata(name)) {
    refuse(
        "the model reads a tensor's content with {}{}: control flow or a size that depends on data "
        "is not supported. Compute both branches and choose with torch.where",
        source.kind().toQualString(), scopes.empty() ? "" : " in module " + scopes.back().path);
  }
  operation(stack);
  // A new constant may be written to later, so the graph gets a copy of it.
  if (makes_tensor && stack.size() == 1 && stack[0].isTensor() &&
      find(stack[0].toTensor()) == nullptr &&
      !stack[0].toTensor().unsafeGetTensorImpl()->is_wrapped_number()) {
    stack.emplace_back();
    record(start_node(aten_op("clone"), name, stack, scopes), stack);
  }
}

}  // namespace dropcast
