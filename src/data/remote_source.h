#pragma once

#include "data/source.h"
#include "support/connection.h"

namespace dropcast {

/// Rows that the process at the other end holds, or makes, as `description` says.
/// `connection` must outlive it.
std::unique_ptr<Source> open_remote(Connection& connection, const std::string& name,
                                    const nlohmann::json& description);

}  // namespace dropcast
