#include "model/op.h"

#include <ATen/ScalarOps.h>

#include "support/errors.h"

namespace dropcast {
namespace {

c10::TypeKind kind_of(const c10::Argument& argument) {
  const auto optional = argument.type()->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : argument.type())->kind();
}

/// Does for one argument what Python's binding does before it calls the dispatcher.
void coerce(c10::IValue& value, c10::TypeKind kind, at::Device device) {
  if (kind == c10::TypeKind::TensorType && value.isScalar()) {
    at::Tensor number = c10::scalar_to_tensor(value.toScalar());
    number.unsafeGetTensorImpl()->set_wrapped_number(true);
    value = std::move(number);
  } else if (kind == c10::TypeKind::FloatType && value.isInt()) {
    value = static_cast<double>(value.toInt());
  } else if (kind == c10::TypeKind::BoolType && value.isInt()) {
    value = value.toInt() != 0;
  } else if (kind == c10::TypeKind::DeviceObjType) {
    value = device;
  }
}

/// cuDNN takes a recurrent layer's state only if it is contiguous.
void make_contiguous(c10::IValue& state) {
  const auto contiguous = [](const at::Tensor& tensor) { return tensor.contiguous(); };
  if (state.isTensor()) {
    state = contiguous(state.toTensor());
  } else {
    state = collect(state.toTensorVector(), contiguous);
  }
}

OpPtr make_op(const c10::OperatorHandle& handle) {
  const auto& arguments = handle.schema().arguments();
  const auto state = handle.schema().argumentIndexWithName("hx");
  auto call = [handle, state, kinds = collect(arguments, kind_of)](Stack& stack, const Node&,
                                                                   const Tile& tile) {
    for (size_t i = 0; i < kinds.size(); ++i) coerce(stack.at(i), kinds[i], tile.device);
    if (state) make_contiguous(stack[*state]);
    handle.callBoxed(stack);
  };
  const std::string& name = handle.schema().name();
  return std::make_shared<const Op>(Op{name.substr(name.rfind(':') + 1), std::move(call),
                                       collect(arguments, &c10::Argument::name), handle});
}

OpPtr find_variant(const Op& op, const std::string& name) {
  const auto is_same = [](const c10::Argument& a, const c10::Argument& b) {
    return a.name() == b.name() && *a.type() == *b.type();
  };
  for (const std::string& overload :
       {op.handle->schema().overload_name(), std::string(), std::string("int"),
        std::string("Tensor_Scalar"), std::string("Tensor_Tensor")}) {
    OpPtr other = find_aten_op(overload.empty() ? name : fmt::format("{}.{}", name, overload));
    if (other && std::ranges::equal(other->handle->schema().arguments(),
                                    op.handle->schema().arguments(), is_same)) {
      return other;
    }
  }
  return nullptr;
}

}  // namespace

OpPtr find_aten_op(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto handle =
      c10::Dispatcher::singleton().findSchema({"aten::" + name.substr(0, dot), overload});
  return handle ? make_op(*handle) : nullptr;
}

OpPtr aten_op(const std::string& name) {
  OpPtr op = find_aten_op(name);
  if (!op) fail("this LibTorch has no aten::{}", name);
  return op;
}

OpPtr pure_variant(const Op& op) {
  if (!op.handle || !op.name.ends_with('_')) return nullptr;
  if (op.name.starts_with("__i")) return find_variant(op, "__" + op.name.substr(3));
  return find_variant(op, op.name.substr(0, op.name.size() - 1));
}

OpPtr own_op(const std::string& name, std::vector<std::string> arg_names, Op::Call call) {
  return std::make_shared<const Op>(
      Op{"dropcast::" + name, std::move(call), std::move(arg_names), std::nullopt});
}

OpPtr value_op(const std::string& name, std::vector<std::string> arg_names,
               std::function<c10::IValue(Stack&, const Node&, const Tile&)> function) {
  auto call = [function = std::move(function)](Stack& stack, const Node& node, const Tile& tile) {
    c10::IValue result = function(stack, node, tile);
    stack.clear();
    stack.push_back(std::move(result));
  };
  return own_op(name, std::move(arg_names), std::move(call));
}

}  // namespace dropcast
