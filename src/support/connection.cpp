#include "support/connection.h"

#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/errors.h"

namespace dropcast {

Connection::Connection(const std::string& host, const std::string& port) {
  const addrinfo wanted{.ai_family = AF_INET, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = ::getaddrinfo(host.c_str(), port.c_str(), &wanted, &found))
    fail("can't find {}, where Python runs: {}", host, ::gai_strerror(error));
  const std::unique_ptr<addrinfo, decltype(&::freeaddrinfo)> address(found, &::freeaddrinfo);
  socket_ = ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (::connect(socket_, address->ai_addr, address->ai_addrlen) != 0) {
    const std::string cause = std::generic_category().message(errno);
    ::close(socket_);
    fail("can't reach Python on {}, port {}: {}", host, port, cause);
  }
  const int on = 1;
  ::setsockopt(socket_, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
}

Connection::~Connection() { ::close(socket_); }

void Connection::write(const void* data, size_t n_bytes) const {
  for (size_t done = 0; done < n_bytes;) {
    const auto n =
        ::send(socket_, static_cast<const char*>(data) + done, n_bytes - done, MSG_NOSIGNAL);
    if (n < 0 && errno != EINTR) throw HungUp();
    done += std::max<ssize_t>(n, 0);
  }
}

void Connection::read(void* data, size_t n_bytes) const {
  for (size_t done = 0; done < n_bytes;) {
    const auto n = ::recv(socket_, static_cast<char*>(data) + done, n_bytes - done, MSG_WAITALL);
    if (n == 0 || (n < 0 && errno != EINTR)) throw HungUp();
    done += std::max<ssize_t>(n, 0);
  }
}

void Connection::send(const Message& message) {
  nlohmann::json fields = message.fields;
  fields["tensors"] = collect(message.tensors, [](const at::Tensor& tensor) {
    return nlohmann::json{dtype_text(tensor.scalar_type()), tensor.sizes().vec()};
  });
  const std::string text = fields.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
  const uint64_t length = text.size();
  const std::string head =
      std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
  const std::scoped_lock lock(sending_);
  write(head.data(), head.size());
  for (const at::Tensor& tensor : message.tensors)
    write(tensor.contiguous().const_data_ptr(), tensor.nbytes());
}

Message Connection::receive() {
  uint64_t length = 0;
  read(&length, sizeof length);
  std::string text(length, '\0');
  read(text.data(), length);
  Message message{nlohmann::json::parse(text), {}};
  for (const nlohmann::json& layout : message.fields.at("tensors")) {
    const at::Tensor& tensor =
        message.tensors.emplace_back(at::empty(layout.at(1).get<Shape>(), dtype_named(layout[0])));
    read(tensor.data_ptr(), tensor.nbytes());
  }
  return message;
}

Message Connection::ask(const Message& question) {
  const std::scoped_lock lock(asking_);
  send(question);
  Message reply = receive();
  if (reply.fields.contains("error")) refuse("{}", reply.fields["error"].get<std::string>());
  return reply;
}

bool Connection::has_hung_up(int patience_ms) const {
  pollfd watched{socket_, POLLRDHUP, 0};
  return ::poll(&watched, 1, patience_ms) > 0;
}

at::ScalarType dtype_named(const std::string& name) {
  for (const at::ScalarType dtype :
       {at::kFloat, at::kLong, at::kDouble, at::kByte, at::kBool, at::kChar, at::kShort, at::kInt,
        at::kHalf, at::kBFloat16, at::kUInt16, at::kUInt32, at::kUInt64, at::kComplexFloat,
        at::kComplexDouble}) {
    if (dtype_text(dtype) == name) return dtype;
  }
  refuse("values of the dtype {} can't be used", name);
}

}  // namespace dropcast
