#include "cluster/group.h"

#include <algorithm>
#include <array>
#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "support/errors.h"
#include "support/range.h"

namespace dropcast {
namespace {

using namespace std::chrono_literals;

/// MPI counts are `int`.
constexpr int64_t kPieceBytes = 1 << 28;
/// Larger messages advance only while both sides poll, so they are not slept through.
constexpr int64_t kSmallBytes = 1 << 20;

void check(int status) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  fail("MPI failed: {}", text.data());
}

/// Starts a non-blocking call and waits for it.
template <typename Start>
void complete(int64_t n_bytes, const Start& start) {
  MPI_Request request = MPI_REQUEST_NULL;
  check(start(&request));
  const auto began = std::chrono::steady_clock::now();
  for (int is_done = 0;;) {
    for (int i = 0; i < 4 && is_done == 0; ++i)
      check(MPI_Test(&request, &is_done, MPI_STATUS_IGNORE));
    if (is_done != 0) return;
    const std::chrono::nanoseconds waited = std::chrono::steady_clock::now() - began;
    if (n_bytes > kSmallBytes) {
      std::this_thread::yield();
    } else {
      // A rank that is idle between jobs looks less often still.
      std::this_thread::sleep_for(
          std::min<std::chrono::nanoseconds>(waited / 4, waited > 1s ? 5ms : 1ms));
    }
  }
}

template <typename Move>
void in_pieces(int64_t n_bytes, const Move& move) {
  for (int64_t offset = 0; offset < n_bytes; offset += kPieceBytes) {
    const int count = static_cast<int>(std::min(kPieceBytes, n_bytes - offset));
    complete(n_bytes, [&](MPI_Request* request) { return move(offset, count, request); });
  }
}

}  // namespace

Group::Group(MPI_Comm communicator) : communicator_(communicator) {
  check(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
  check(MPI_Comm_rank(communicator_, &rank_));
  check(MPI_Comm_size(communicator_, &size_));
}

Group::Group(Group&& other) noexcept
    : communicator_(std::exchange(other.communicator_, MPI_COMM_NULL)),
      rank_(other.rank_),
      size_(other.size_) {}

Group::~Group() {
  if (communicator_ != MPI_COMM_NULL) MPI_Comm_free(&communicator_);
}

Group Group::copy_of(MPI_Comm communicator) {
  MPI_Comm copy = MPI_COMM_NULL;
  check(MPI_Comm_dup(communicator, &copy));
  return Group(copy);
}

Group Group::split(int colour) const {
  MPI_Comm part = MPI_COMM_NULL;
  check(MPI_Comm_split(communicator_, colour, rank_, &part));
  return Group(part);
}

Group Group::split_by_node() const {
  MPI_Comm part = MPI_COMM_NULL;
  check(MPI_Comm_split_type(communicator_, MPI_COMM_TYPE_SHARED, rank_, MPI_INFO_NULL, &part));
  return Group(part);
}

void Group::meet_before(int64_t n_bytes) const {
  if (n_bytes <= kSmallBytes) return;
  complete(0, [&](MPI_Request* request) { return MPI_Ibarrier(communicator_, request); });
}

void Group::broadcast(void* data, int64_t n_bytes) const {
  meet_before(n_bytes);
  in_pieces(n_bytes, [&](int64_t offset, int count, MPI_Request* request) {
    return MPI_Ibcast(static_cast<char*>(data) + offset, count, MPI_BYTE, 0, communicator_,
                      request);
  });
}

std::string Group::broadcast(std::string text) const {
  int64_t n_bytes = std::ssize(text);
  broadcast(&n_bytes, sizeof n_bytes);
  text.resize(n_bytes);
  broadcast(text.data(), n_bytes);
  return text;
}

void Group::all_gather(const void* mine, void* all, int64_t n_bytes) const {
  meet_before(n_bytes);
  in_pieces(n_bytes, [&](int64_t offset, int count, MPI_Request* request) {
    // One item of this type is a piece, and the next rank's lies `n_bytes` further on.
    MPI_Datatype piece = MPI_DATATYPE_NULL;
    MPI_Datatype spaced = MPI_DATATYPE_NULL;
    check(MPI_Type_contiguous(count, MPI_BYTE, &piece));
    check(MPI_Type_create_resized(piece, 0, n_bytes, &spaced));
    check(MPI_Type_commit(&spaced));
    const int status =
        MPI_Iallgather(static_cast<const char*>(mine) + offset, count, MPI_BYTE,
                       static_cast<char*>(all) + offset, 1, spaced, communicator_, request);
    MPI_Type_free(&piece);
    MPI_Type_free(&spaced);
    return status;
  });
}

std::vector<std::string> Group::all_gather(const std::string& text) const {
  const int64_t n_bytes = max(std::ssize(text) + 1);
  std::string mine = text;
  mine.resize(n_bytes);
  std::string all(n_bytes * size_, '\0');
  all_gather(mine.data(), all.data(), n_bytes);
  std::vector<std::string> texts;
  texts.reserve(size_);
  for (int rank = 0; rank < size_; ++rank) texts.emplace_back(&all[rank * n_bytes]);
  return texts;
}

int64_t Group::max(int64_t number) const {
  int64_t largest = 0;
  complete(0, [&](MPI_Request* request) {
    return MPI_Iallreduce(&number, &largest, 1, MPI_INT64_T, MPI_MAX, communicator_, request);
  });
  return largest;
}

// An empty synchronous message first lets both sides sleep until the other is there. It also keeps
// senders from piling up unexpected messages in the receiver's memory.
void Group::send(int to, const void* data, int64_t n_bytes) const {
  complete(0, [&](MPI_Request* request) {
    return MPI_Issend(nullptr, 0, MPI_BYTE, to, 0, communicator_, request);
  });
  in_pieces(n_bytes, [&](int64_t offset, int count, MPI_Request* request) {
    return MPI_Isend(static_cast<const char*>(data) + offset, count, MPI_BYTE, to, 0, communicator_,
                     request);
  });
}

void Group::receive(int from, void* data, int64_t n_bytes) const {
  complete(0, [&](MPI_Request* request) {
    return MPI_Irecv(nullptr, 0, MPI_BYTE, from, 0, communicator_, request);
  });
  in_pieces(n_bytes, [&](int64_t offset, int count, MPI_Request* request) {
    return MPI_Irecv(static_cast<char*>(data) + offset, count, MPI_BYTE, from, 0, communicator_,
                     request);
  });
}

std::string first_nonempty(const Group& group, const std::string& text) {
  for (const std::string& other : group.all_gather(text)) {
    if (!other.empty()) return other;
  }
  return {};
}

}  // namespace dropcast
