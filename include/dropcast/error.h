#pragma once

#include <stdexcept>

namespace dropcast {

/// A fault in what the user gave: an option, the model or the data. The program exits with 2.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace dropcast
