#pragma once

#include <nlohmann/json.hpp>

#include "support/tensors.h"

namespace dropcast {

/// `torch.export` numbers these in its own way, not as c10 does.
at::ScalarType export_dtype(const nlohmann::json& code);
at::MemoryFormat export_memory_format(const nlohmann::json& code);

/// The tag and the content of one of the schema's unions, such as {"as_int": 3}.
struct Tagged {
  explicit Tagged(const nlohmann::json& object);

  std::string tag;
  const nlohmann::json& content;
};

}  // namespace dropcast
