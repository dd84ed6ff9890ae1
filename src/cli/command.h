#pragma once

#include <string>
#include <vector>

#include "dropcast/settings.h"

namespace dropcast {

struct Command {
  std::string name;
  Settings settings;
  std::vector<std::string> operands;  ///< For the commands that take no model.
  bool shows_graph = false;
  std::string reply;  ///< If not empty, all there is to do is to print it: help or the version.
};

/// Reads the command line, and the configuration file that it may name. Refuses bad usage.
Command parse_command(const std::vector<std::string>& arguments);

}  // namespace dropcast
