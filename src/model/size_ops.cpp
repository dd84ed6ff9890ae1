#include "model/size_ops.h"

#include <cmath>
#include <map>

namespace dropcast {
namespace {

enum class Result : uint8_t { kLikeArguments, kInt, kFloat, kBool, kBitwise };

// long double holds every int64 exactly, so one table serves integers and floats.
using Number = long double;

struct SizeFunction {
  Result result;
  Number (*apply)(Number, Number);
};

int64_t bits(Number number) { return static_cast<int64_t>(number); }

const std::map<std::string, SizeFunction>& size_functions() {
  using enum Result;
  using N = Number;
  static const std::map<std::string, SizeFunction> functions = {
      {"add", {kLikeArguments, [](N a, N b) { return a + b; }}},
      {"sub", {kLikeArguments, [](N a, N b) { return a - b; }}},
      {"mul", {kLikeArguments, [](N a, N b) { return a * b; }}},
      {"floordiv", {kLikeArguments, [](N a, N b) { return std::floor(a / b); }}},
      {"mod", {kLikeArguments, [](N a, N b) { return a - b * std::floor(a / b); }}},
      {"pow", {kLikeArguments, [](N a, N b) { return std::pow(a, b); }}},
      {"neg", {kLikeArguments, [](N a, N) { return -a; }}},
      {"pos", {kLikeArguments, [](N a, N) { return a; }}},
      {"abs", {kLikeArguments, [](N a, N) { return std::abs(a); }}},
      {"sym_max", {kLikeArguments, [](N a, N b) { return std::max(a, b); }}},
      {"sym_min", {kLikeArguments, [](N a, N b) { return std::min(a, b); }}},
      {"truediv", {kFloat, [](N a, N b) { return a / b; }}},
      {"sym_float", {kFloat, [](N a, N) { return a; }}},
      {"sym_sqrt", {kFloat, [](N a, N) { return std::sqrt(a); }}},
      {"_sym_sqrt", {kFloat, [](N a, N) { return std::sqrt(a); }}},
      {"sym_int", {kInt, [](N a, N) { return std::trunc(a); }}},
      {"trunc", {kInt, [](N a, N) { return std::trunc(a); }}},
      {"floor", {kInt, [](N a, N) { return std::floor(a); }}},
      {"ceil", {kInt, [](N a, N) { return std::ceil(a); }}},
      {"eq", {kBool, [](N a, N b) -> N { return a == b; }}},
      {"ne", {kBool, [](N a, N b) -> N { return a != b; }}},
      {"lt", {kBool, [](N a, N b) -> N { return a < b; }}},
      {"le", {kBool, [](N a, N b) -> N { return a <= b; }}},
      {"gt", {kBool, [](N a, N b) -> N { return a > b; }}},
      {"ge", {kBool, [](N a, N b) -> N { return a >= b; }}},
      {"and_", {kBitwise, [](N a, N b) -> N { return bits(a) & bits(b); }}},
      {"or_", {kBitwise, [](N a, N b) -> N { return bits(a) | bits(b); }}},
      {"xor", {kBitwise, [](N a, N b) -> N { return bits(a) ^ bits(b); }}},
      {"lshift", {kInt, [](N a, N b) { return a * std::exp2(b); }}},
      {"rshift", {kInt, [](N a, N b) { return std::floor(a / std::exp2(b)); }}},
      {"sym_not", {kBool, [](N a, N) -> N { return a == 0; }}},
  };
  return functions;
}

Number to_number(const c10::IValue& value) {
  return value.isInt() ? static_cast<Number>(value.toInt()) : value.toScalar().toDouble();
}

c10::IValue apply(const SizeFunction& function, const Stack& args) {
  const Number result = function.apply(to_number(args.at(0)), to_number(args.back()));
  const bool has_float = args.front().isDouble() || args.back().isDouble();
  const bool has_flags = args.front().isBool() && args.back().isBool();
  if (function.result == Result::kBool || (function.result == Result::kBitwise && has_flags))
    return result != 0;
  if (function.result == Result::kFloat ||
      (function.result == Result::kLikeArguments && has_float)) {
    return static_cast<double>(result);
  }
  TORCH_CHECK(std::abs(result) <= static_cast<Number>(INT64_MAX), "a size is out of range");
  return static_cast<int64_t>(result);
}

}  // namespace

OpPtr find_size_op(const std::string& target) {
  const size_t dot = target.rfind('.');
  const std::string package = target.substr(0, dot);
  if (package != "_operator" && package != "torch" && package != "math") return nullptr;
  const std::string name = target.substr(dot + 1);
  if (name == "sym_ite") {
    return value_op("size_ite", {}, [](const Stack& args, const Node&, const Tile&) {
      return args.at(to_number(args.at(0)) != 0 ? 1 : 2);
    });
  }
  const auto found = size_functions().find(name);
  if (found == size_functions().end()) return nullptr;
  return value_op("size_" + name, {},
                  [function = found->second](const Stack& args, const Node&, const Tile&) {
                    return apply(function, args);
                  });
}

}  // namespace dropcast
