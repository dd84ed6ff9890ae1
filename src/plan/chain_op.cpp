#include "plan/chain_op.h"

#include "kernels/chain.h"
#include "model/edit.h"
#include "sites/draw.h"

namespace dropcast {
namespace {

constexpr std::array<std::string_view, 20> kStepNames = {
    "load",     "add",   "multiply",   "divide",     "store",    "mask",      "scale",
    "quotient", "clamp", "leaky_relu", "elu",        "gelu",     "tanh_gelu", "silu",
    "sigmoid",  "tanh",  "hard_swish", "layer_norm", "rms_norm", "softmax"};
static_assert(kStepNames.size() == static_cast<size_t>(StepKind::kSoftmax) + 1);

/// The arguments are the rows' axis and what comes before them there, the chain's axis, and then
/// for each step its name, operand, three numbers, format, and its two flags.
constexpr size_t kFirstStepArg = 3;
constexpr size_t kStepArgs = 8;

StepKind kind_named(const c10::IValue& name) {
  return static_cast<StepKind>(std::ranges::find(kStepNames, name.toStringRef()) -
                               kStepNames.begin());
}

void call_chain(Stack& args, const Node& node, const Tile& tile) {
  Chain chain;
  if (node.site) {
    chain.stream = node.site->stream;
    chain.drop = drop_of(*node.site, tile);
  }
  if (!args[0].isNone()) chain.stream.layout = {args[0].toInt(), args[1].toInt()};
  chain.axis = args[2].toOptional<int64_t>();
  chain.steps.reserve(args.size() / kStepArgs);
  for (auto step = args.begin() + kFirstStepArg; step != args.end(); step += kStepArgs) {
    const auto real = [&](int i) { return static_cast<float>(step[i].toDouble()); };
    chain.steps.push_back({kind_named(step[0]),
                           step[1].isNone() ? at::Tensor() : std::move(step[1]).toTensor(), real(2),
                           real(3), real(4), static_cast<Format>(step[5].toInt()), step[6].toBool(),
                           step[7].toBool()});
  }
  args.clear();
  for (at::Tensor& result : run_chain(std::move(chain), tile)) args.emplace_back(std::move(result));
}

}  // namespace

Node chain_node(const Node& origin, const Type& type, std::optional<int64_t> axis,
                const PlannedSteps& steps, std::vector<ValueId> outputs) {
  static const OpPtr op = own_op("chain", {}, call_chain);
  std::vector<Operand> args{{}, {}, number(axis)};
  if (type.rows) {
    args[0] = number(type.rows->axis);
    args[1] = number(type.rows->before);
  }
  for (const PlannedStep& step : steps) {
    args.insert(args.end(), {number(std::string(kStepNames.at(static_cast<size_t>(step.kind)))),
                             step.operand, number(step.a), number(step.b), number(step.c),
                             number(static_cast<int64_t>(step.format)), number(step.is_shared),
                             number(step.is_watched)});
  }
  return origin.derive(op, std::move(args), std::move(outputs));
}

std::optional<std::pair<Operand, Operand>> as_function(const Node& node) {
  if (!node.is("dropcast::chain") || node.args.size() != kFirstStepArg + 3 * kStepArgs)
    return std::nullopt;
  const Operand* load = &node.args[kFirstStepArg];
  const Operand* step = load + kStepArgs;
  const StepKind kind = kind_named(step[0].constant);
  if (!is_function(kind) || load[6].constant.toBool()) return std::nullopt;
  return std::pair(load[1], Operand::list(c10::FloatType::get(), {number(static_cast<double>(kind)),
                                                                  step[2], step[3], step[4]}));
}

std::optional<ChainStep> read_function(const c10::IValue& argument) {
  if (argument.isNone()) return std::nullopt;
  const std::vector<double> numbers = argument.toDoubleVector();
  const auto real = [&](int i) { return static_cast<float>(numbers[i]); };
  return ChainStep{
      .kind = static_cast<StepKind>(numbers[0]), .a = real(1), .b = real(2), .c = real(3)};
}

}  // namespace dropcast
