#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "model/graph.h"

namespace dropcast {

/// Appends the nodes of one graph of a `torch.export` file to a `Graph`, inlining its blocks.
class ExportNodes {
 public:
  explicit ExportNodes(Graph& graph) : graph_(graph) {}

  /// Says what a name in the file stands for.
  void bind(const std::string& name, Operand operand);
  void read(const nlohmann::json& nodes);
  /// The operand for an argument, such as {"as_tensor": {"name": "x"}}.
  Operand operand(const nlohmann::json& argument) const;

 private:
  Operand named(const nlohmann::json& name) const;
  Operand list(const std::string& tag, const nlohmann::json& items) const;
  std::vector<Operand> schema_arguments(const Op& op, const nlohmann::json& inputs) const;
  void read_call(const nlohmann::json& node, const std::string& target);
  void read_block(const nlohmann::json& node, const std::string& target);

  Graph& graph_;
  std::map<std::string, Operand> names_;
  std::optional<at::ScalarType> autocast_;
};

}  // namespace dropcast
