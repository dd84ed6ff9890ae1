#include "model/op.h"

#include <ATen/ScalarOps.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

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

}  // namespace

OpPtr find_aten_op(const std::string& name) {
  const size_t dot = name.find('.');
  const std::string base = name.substr(0, dot);
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  const auto handle = c10::Dispatcher::singleton().findSchema({"aten::" + base, overload});
  if (!handle) return nullptr;
  std::vector<c10::TypeKind> kinds;
  for (const auto& argument : handle->schema().arguments()) kinds.push_back(kind_of(argument));
  auto call = [handle = *handle, kinds](Stack& stack, const Tile& tile) {
    for (size_t i = 0; i < kinds.size(); ++i) coerce(stack.at(i), kinds[i], tile.device);
    handle.callBoxed(stack);
  };
  return std::make_shared<const Op>(Op{base, std::move(call), handle, {}});
}

OpPtr aten_op(const std::string& name) {
  OpPtr op = find_aten_op(name);
  if (!op) fail("this LibTorch has no aten::{}", name);
  return op;
}

OpPtr own_op(const std::string& name, Op::Call call, std::any detail) {
  return std::make_shared<const Op>(
      Op{"dropcast::" + name, std::move(call), std::nullopt, std::move(detail)});
}

OpPtr value_op(const std::string& name,
               std::function<c10::IValue(const Stack&, const Tile&)> function, std::any detail) {
  auto call = [function = std::move(function)](Stack& stack, const Tile& tile) {
    c10::IValue result = function(stack, tile);
    stack.clear();
    stack.push_back(std::move(result));
  };
  return own_op(name, std::move(call), std::move(detail));
}

OpPtr autocast_op(const OpPtr& op, at::ScalarType dtype) {
  Op wrapped = *op;
  wrapped.call = [op, dtype](Stack& stack, const Tile& tile) {
    const at::DeviceType type = tile.device.type();
    at::autocast::set_autocast_dtype(type, dtype);
    at::autocast::set_autocast_enabled(type, true);
    const auto restore =
        c10::make_scope_exit([type] { at::autocast::set_autocast_enabled(type, false); });
    op->call(stack, tile);
  };
  return std::make_shared<const Op>(std::move(wrapped));
}

}  // namespace dropcast
