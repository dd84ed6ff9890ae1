#include "model/script_file.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/csrc/jit/serialization/import_read.h>

#include "model/script_trace.h"
#include "support/errors.h"

namespace dropcast {
namespace {

/// The first fraction that the module's `forward` holds, which in a Dropout module is its rate.
std::string rate_text(const torch::jit::Module& module) {
  const auto forward = module.find_method("forward");
  if (!forward) return "";
  for (const torch::jit::Node* node : forward->graph()->nodes()) {
    const auto constant =
        node->outputs().size() == 1 ? torch::jit::toIValue(node->output()) : std::nullopt;
    if (constant && constant->isDouble()) return fmt::format("{:g}", constant->toDouble());
  }
  return "";
}

/// The batch size of a trace's example, if the file has kept that.
std::optional<int64_t> read_traced_rows(std::istream& content) {
  caffe2::serialize::PyTorchStreamReader archive(&content);
  if (!archive.hasRecord("traced_inputs.pkl")) return std::nullopt;
  const c10::IValue examples = torch::jit::readArchiveAndTensors(
      "traced_inputs", "", "", std::nullopt, std::nullopt, at::Device(at::kCPU), archive);
  std::optional<int64_t> n_rows;
  examples.visit([&](const c10::IValue& item) {
    if (!n_rows && item.isTensor() && item.toTensor().dim() > 0 && item.toTensor().size(0) > 0)
      n_rows = item.toTensor().size(0);
    return false;
  });
  return n_rows;
}

class ScriptFile final : public ModelFile {
 public:
  ScriptFile(std::istream& content, at::Device device)
      : module_(torch::jit::load(content, device)),
        device_(device),
        traced_rows_(read_traced_rows(content)) {
    if (!module_.find_method("forward")) refuse("the model has no forward method");
    for (const c10::Argument& argument : arguments()) {
      if (takes_tensor(argument)) {
        inputs_.push_back({argument.name(), std::nullopt, std::nullopt,
                           argument.type()->kind() == c10::TypeKind::OptionalType});
      } else if (!argument.default_value()) {
        refuse("the model's input {} is not a tensor and has no default", argument.name());
      }
    }
    if (inputs_.empty()) refuse("the model takes no tensor as input");
  }

  std::string format() const override { return "TorchScript"; }
  const std::vector<InputSpec>& inputs() const override { return inputs_; }

  at::ScalarType float_type() const override {
    for (const at::Tensor& weight : module_.parameters()) {
      if (weight.is_floating_point()) return weight.scalar_type();
    }
    return at::kFloat;
  }

  std::string outline() const override {
    std::string sites = "modules that draw:\n";
    std::string norms = "frozen norms:\n";
    for (const auto& [name, module] : module_.named_modules()) {
      const std::string type = module.type()->name().value_or("Module").name();
      if (draws_itself(*module.type())) {
        sites += fmt::format("  {}  {}  {}\n", name, type,
                             type.find("Dropout") == std::string::npos ? "" : rate_text(module));
      }
      if (module.attr("running_mean", c10::IValue()).isTensor())
        norms += fmt::format("  {}\n", name);
    }
    return sites + norms;
  }

  // A trace may have its example's batch size in it, and a script that of its author.
  Batches batches() const override {
    return {true, traced_rows_ ? Shape{*traced_rows_} : Shape{2, 1}, traced_rows_.has_value()};
  }

  Model model(const Tensors& examples) const override {
    Stack stack;
    auto next = examples.begin();
    for (const c10::Argument& argument : arguments()) {
      const at::Tensor tensor = takes_tensor(argument) ? *next++ : at::Tensor();
      stack.push_back(tensor.defined() ? tensor : argument.default_value().value_or(c10::IValue()));
    }
    Model model = trace_with_dropout(module_, stack, device_);
    if (model.has_training_rates) {
      model.record_evaluation = [this, stack] { return trace_evaluation(module_, stack, device_); };
      // A script may hold a traced module, which has lost as much as any other trace.
      if (!model.is_flagged_as_eval) return model;
    }
    model.tangled_ops = kDropoutOps;
    model.is_flagged_as_eval |= !module_.is_training();
    // A trace keeps its modules' flags, though train() may have set them since.
    const auto was_traced_with = [&](int flag) {
      return std::ranges::any_of(
          model.graph.nodes, [&](const Node& node) { return node.number_arg("train") == flag; });
    };
    model.has_training_rates = module_.is_training() && was_traced_with(1) && !was_traced_with(0);
    return model;
  }

 private:
  static bool takes_tensor(const c10::Argument& argument) {
    return argument.type()->isSubtypeOf(*c10::OptionalType::ofTensor()) &&
           argument.type()->kind() != c10::TypeKind::NoneType;
  }

  c10::ArrayRef<c10::Argument> arguments() const {
    return c10::ArrayRef(module_.get_method("forward").function().getSchema().arguments()).slice(1);
  }

  torch::jit::Module module_;
  at::Device device_;
  std::optional<int64_t> traced_rows_;
  std::vector<InputSpec> inputs_;
};

}  // namespace

std::unique_ptr<ModelFile> open_script(std::istream& content, at::Device device) {
  return std::make_unique<ScriptFile>(content, device);
}

}  // namespace dropcast
