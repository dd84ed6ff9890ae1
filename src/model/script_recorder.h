#pragma once

#include <torch/csrc/jit/ir/ir.h>

#include <map>
#include <unordered_map>

#include "model/graph.h"

namespace dropcast {

/// Runs the operators of a TorchScript program on concrete values, and builds a `Graph` of those
/// that make tensors. It knows a tensor by its identity.
class ScriptRecorder {
 public:
  explicit ScriptRecorder(at::Device device) : device_(device) {}

  void add_input(const at::Tensor& tensor);
  void add_weight(const std::string& name, const at::Tensor& tensor);
  void add_output(const at::Tensor& tensor) { graph_.outputs.push_back(operand(tensor).value); }
  const Graph& graph() const { return graph_; }

  /// Replaces the arguments on the stack with the operator's results.
  void call(const torch::jit::Node& source, Stack& stack, const std::vector<Scope>& scopes);

 private:
  struct Known {
    /// Keeps the address from being used again, without keeping the numbers.
    c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;
    ValueId value;
    bool on_data;
  };

  const Known* find(const at::Tensor& tensor) const;
  ValueId bind(const at::Tensor& tensor, bool on_data);
  Operand operand(const c10::IValue& value);
  bool is_on_data(const c10::IValue& value) const;
  Node start_node(OpPtr op, const std::string& name, const Stack& arguments,
                  const std::vector<Scope>& scopes);
  void record(Node node, Stack& stack);

  at::Device device_;
  Graph graph_;
  std::unordered_map<const c10::TensorImpl*, Known> known_;
  std::map<std::string, int> n_named_;
};

}  // namespace dropcast
