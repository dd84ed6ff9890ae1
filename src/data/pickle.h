#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace dropcast {

/// What a pickle of protocol 2 to 5 describes. Nothing in it is ever called.
class Pickle {
 public:
  struct Value {
    enum Kind : uint8_t {
      kOther,
      kInteger,
      kText,
      kSequence,
      kMapping,
      kGlobal,      ///< `text` is "module.name".
      kCall,        ///< `items` are the callee and its arguments.
      kPersistent,  ///< `items` has its id.
    };
    Kind kind = kOther;
    int64_t number = 0;
    std::string text;
    std::vector<Value*> items;
    /// Keys and values in turn: a mapping's, or those that were set in a call's result.
    std::vector<Value*> entries;
  };

  /// Throws `std::out_of_range` if the bytes are no such pickle.
  explicit Pickle(std::string_view bytes);

  /// Values may hold one another in a circle.
  const Value& root() const { return *root_; }

 private:
  class Machine;

  std::deque<Value> values_;
  const Value* root_ = nullptr;
};

}  // namespace dropcast
