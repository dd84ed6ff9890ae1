#pragma once

#include <mutex>
#include <nlohmann/json.hpp>
#include <string>

#include "dropcast/error.h"
#include "support/tensors.h"

namespace dropcast {

/// On the wire: the length of a JSON object in 8 bytes, the object, then the bytes of each tensor
/// that it lists under "tensors" as [dtype, shape].
struct Message {
  nlohmann::json fields;
  Tensors tensors;
};

/// The other end has closed the connection.
class HungUp : public InputError {
 public:
  HungUp() : InputError("the Python process that started this job has gone") {}
};

/// A TCP connection to the Python process that started this one. Any thread may use it.
class Connection {
 public:
  Connection(const std::string& host, const std::string& port);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void send(const Message& message);
  Message receive();
  /// Sends, and gives the reply. Refuses with the reply's "error", if it has one.
  Message ask(const Message& question);
  /// Waits up to that long for the other end to close.
  bool has_hung_up(int patience_ms) const;

 private:
  void write(const void* data, size_t n_bytes) const;
  void read(void* data, size_t n_bytes) const;

  int socket_ = -1;
  std::mutex sending_;
  std::mutex asking_;
};

/// The dtype that `dtype_text` names so.
at::ScalarType dtype_named(const std::string& name);

}  // namespace dropcast
