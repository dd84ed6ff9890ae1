// What cuDNN and cuBLAS do otherwise than the CPU, and the ops that only they have.

#include "libraries.h"

#include <ATen/ATen.h>

#include "mock.h"

namespace dropcast::mock {
namespace {

using Stack = torch::jit::Stack;

bool is_narrow(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined() &&
         at::isReducedFloatingType(value.toTensor().scalar_type());
}

void check_state(const c10::IValue& state) {
  for (const at::Tensor& tensor :
       state.isTensor() ? std::vector{state.toTensor()} : state.toTensorVector())
    TORCH_CHECK(tensor.is_contiguous(), "hx is not contiguous");
}

void round_to_tf32(c10::IValue& operand) {
  const at::Tensor given = operand.toTensor();
  if (given.scalar_type() != at::kFloat) return;
  operand = at::where(given.isnan(), given,
                      given.view(at::kInt).add(0x1000).bitwise_and(~0x1FFF).view(at::kFloat));
}

/// cuDNN's result is channels-last if its input or its weight is.
at::Tensor in_layout_of(const at::Tensor& result, const Stack& args) {
  for (const c10::IValue& operand : {args[0], args[1]}) {
    const at::MemoryFormat format = operand.toTensor().suggest_memory_format();
    if (format != at::MemoryFormat::Contiguous) return result.contiguous(format);
  }
  return result.contiguous();
}

at::Tensor convolve_and_relu(const Stack& args, bool has_residual) {
  TORCH_CHECK(args[0].toTensor().dim() > 3, "cuDNN has no convolution in 1D");
  const auto rest = args.begin() + (has_residual ? 4 : 2);
  const std::vector<int64_t> stride = rest[1].toIntVector();
  at::Tensor sums = at::convolution(args[0].toTensor(), args[1].toTensor(), rest[0].toTensor(),
                                    stride, rest[2].toIntVector(), rest[3].toIntVector(), false,
                                    std::vector<int64_t>(stride.size()), rest[4].toInt());
  if (has_residual) {
    TORCH_CHECK(args[2].toTensor().sizes() == sums.sizes(), "the residual has the wrong shape");
    sums.add_(args[2].toTensor(), args[3].toScalar());
  }
  return in_layout_of(at::fmax(sums, at::zeros({})), args);
}

/// The first tensor's dtype, which all must have.
at::ScalarType widen_operands(const c10::FunctionSchema& schema, Stack& stack) {
  const at::ScalarType dtype = stack[0].toTensor().scalar_type();
  for (c10::IValue& operand : stack) {
    if (!operand.isTensor() || !operand.toTensor().defined()) continue;
    TORCH_CHECK(operand.toTensor().scalar_type() == dtype, schema.name(), " gets several dtypes");
    operand = operand.toTensor().to(at::kFloat);
  }
  return dtype;
}

/// Whether the CPU lacks the op in 16 bits, or is slow at it.
bool takes_float32(const std::string& name) {
  return name.ends_with("mm") || name.find("convolution") != std::string::npos ||
         name.find("avg_pool") != std::string::npos || name.find("upsample") != std::string::npos;
}

void call_in_float32(const c10::OperatorHandle& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const c10::IValue out = schema.arguments().back().is_out() ? stack.back() : c10::IValue();
  at::ScalarType dtype = widen_operands(schema, stack);
  if (schema.name().starts_with("aten::cudnn_convolution")) {
    stack = {convolve_and_relu(stack, schema.name().ends_with("add_relu"))};
  } else if (schema.overload_name() == "dtype") {
    dtype = stack[2].toScalarType();
    stack = {at::mm(stack[0].toTensor(), stack[1].toTensor())};
  } else {
    op.callBoxed(stack);
  }
  const at::Tensor result = stack[0].toTensor();
  stack[0] = out.isNone() ? result.to(dtype) : out.toTensor().resize_(result.sizes()).copy_(result);
}

}  // namespace

void call_like_a_gpu(const c10::OperatorHandle& op, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::string& name = schema.name();
  if (const auto state = schema.argumentIndexWithName("hx")) check_state(stack[*state]);
  const auto flag = schema.argumentIndexWithName("allow_tf32");
  if (flag ? stack[*flag].toBool()
           : name == "aten::convolution" && at::globalContext().allowTF32CuDNN()) {
    round_to_tf32(stack[0]);
    round_to_tf32(stack[1]);
  }
  const bool convolves = name == "aten::convolution" || name == "aten::_convolution";
  const Stack operands = convolves ? stack : Stack();
  if (takes_float32(name) && is_narrow(stack[0])) {
    call_in_float32(op, stack);
  } else {
    op.callBoxed(stack);
  }
  if (convolves) stack[0] = in_layout_of(stack[0].toTensor(), operands);
  if (has_fault(c10::toString(schema.operator_name()))) stack[0].toTensor().zero_();
}

}  // namespace dropcast::mock
