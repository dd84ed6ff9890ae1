// LibTorch's own reader takes only protocol 2, no OrderedDict, and no number from 2^31 on. The
// opcodes are those of Python's pickletools.

#include "data/pickle.h"

#include <cstring>
#include <map>
#include <stdexcept>

namespace dropcast {

class Pickle::Machine {
 public:
  Machine(std::string_view bytes, std::deque<Value>& values) : bytes_(bytes), values_(values) {}

  const Value* run() {
    for (auto code = unsigned_of(1); code != '.'; code = unsigned_of(1)) {
      if (!read_scalar(code) && !read_container(code) && !read_object(code) && !keep_books(code))
        throw std::out_of_range("an unknown opcode");
    }
    return top();
  }

 private:
  using Values = std::vector<Value*>;

  std::string_view take(uint64_t n_bytes) {
    if (n_bytes > bytes_.size()) throw std::out_of_range("the pickle is cut short");
    const std::string_view taken = bytes_.substr(0, n_bytes);
    bytes_.remove_prefix(n_bytes);
    return taken;
  }
  uint64_t unsigned_of(size_t n_bytes) {
    uint64_t number = 0;
    std::memcpy(&number, take(n_bytes).data(), n_bytes);
    return number;
  }
  std::string line() {
    std::string text(take(bytes_.find('\n')));
    take(1);
    return text;
  }

  bool push(Value value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }
  Value* top() const { return stack_.at(stack_.size() - 1); }
  Values pop(size_t n) {
    if (n > stack_.size()) throw std::out_of_range("the stack is empty");
    Values values(stack_.end() - static_cast<int64_t>(n), stack_.end());
    stack_.resize(stack_.size() - n);
    return values;
  }
  Values pop_to_mark() {
    const size_t mark = marks_.at(marks_.size() - 1);
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  bool push_signed(uint64_t n_bytes) {
    if (n_bytes > 8) {
      take(n_bytes);
      return push({});
    }
    const uint64_t n_spare_bits = (64 - 8 * n_bytes) % 64;
    return push({Value::kInteger,
                 static_cast<int64_t>(unsigned_of(n_bytes) << n_spare_bits) >> n_spare_bits});
  }
  bool push_text(size_t n_length_bytes) {
    return push({Value::kText, 0, std::string(take(unsigned_of(n_length_bytes)))});
  }

  bool read_scalar(uint64_t code) {
    switch (code) {
      case 'N':
        return push({});
      case 'G':  // A float.
        take(8);
        return push({});
      case 0x88:  // True and False.
      case 0x89:
        return push({Value::kInteger, code == 0x88 ? 1 : 0});
      case 'K':
      case 'M':
        return push({Value::kInteger, static_cast<int64_t>(unsigned_of(code == 'K' ? 1 : 2))});
      case 'J':
        return push_signed(4);
      case 0x8A:  // Longer integers.
      case 0x8B:
        return push_signed(unsigned_of(code == 0x8A ? 1 : 4));
      case 0x8C:  // Strings and bytes, by the size of their length.
      case 'U':
      case 'C':
        return push_text(1);
      case 'X':
      case 'T':
      case 'B':
        return push_text(4);
      case 0x8D:
      case 0x8E:
      case 0x96:
        return push_text(8);
      default:
        return false;
    }
  }

  bool extend(const Values& values, Values Value::* part) {
    Values& held = top()->*part;
    held.insert(held.end(), values.begin(), values.end());
    return true;
  }

  bool read_container(uint64_t code) {
    switch (code) {
      case '}':
        return push({Value::kMapping});
      case ']':
      case ')':
      case 0x8F:  // A set.
        return push({Value::kSequence});
      case 't':
      case 0x91:  // A frozen set.
        return push({Value::kSequence, 0, {}, pop_to_mark()});
      case 0x85:  // Tuples of one to three.
      case 0x86:
      case 0x87:
        return push({Value::kSequence, 0, {}, pop(code - 0x84)});
      case 'a':
        return extend(pop(1), &Value::items);
      case 'e':
      case 0x90:
        return extend(pop_to_mark(), &Value::items);
      case 's':
        return extend(pop(2), &Value::entries);
      case 'u':
        return extend(pop_to_mark(), &Value::entries);
      default:
        return false;
    }
  }

  bool read_object(uint64_t code) {
    switch (code) {
      case 'c': {
        const std::string module = line();
        return push({Value::kGlobal, 0, module + "." + line()});
      }
      case 0x93: {
        const Values names = pop(2);
        return push(
            {Value::kGlobal, 0, names[0]->text.substr(0, 99) + "." + names[1]->text.substr(0, 99)});
      }
      case 'R':
      case 0x81:  // New objects, the second with keywords.
      case 0x92:
        return push({Value::kCall, 0, {}, pop(code == 0x92 ? 3 : 2)});
      case 'Q':
        return push({Value::kPersistent, 0, {}, pop(1)});
      default:
        return false;
    }
  }

  bool keep_books(uint64_t code) {
    if (code == '(') {
      marks_.push_back(stack_.size());
    } else if (code == 'q' || code == 'r' || code == 0x94) {
      const uint64_t index = code == 0x94 ? memo_.size() : unsigned_of(code == 'q' ? 1 : 4);
      memo_[index] = top();
    } else if (code == 'h' || code == 'j') {
      stack_.push_back(memo_.at(unsigned_of(code == 'h' ? 1 : 4)));
    } else if (code == 0x80 || code == 0x95) {  // The protocol, and a frame's length.
      take(code == 0x80 ? 1 : 8);
    } else if (code == 'b' || code == '0') {  // An object's state is of no use here.
      pop(1);
    } else if (code == '1') {
      pop_to_mark();
    } else {
      return false;
    }
    return true;
  }

  std::string_view bytes_;
  std::deque<Value>& values_;
  Values stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Value*> memo_;
};

Pickle::Pickle(std::string_view bytes) : root_(Machine(bytes, values_).run()) {}

}  // namespace dropcast
