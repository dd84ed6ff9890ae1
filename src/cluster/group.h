#pragma once

#include <mpi.h>

#include <cstdint>
#include <string>
#include <vector>

namespace dropcast {

/// An MPI communicator that moves host bytes, any number of them. All calls but `send` and
/// `receive` are collective. A waiting rank sleeps, so that it does not slow those that compute.
class Group {
 public:
  /// Duplicates `communicator`.
  static Group copy_of(MPI_Comm communicator);
  Group(Group&& other) noexcept;
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  Group& operator=(Group&&) = delete;
  ~Group();

  int rank() const { return rank_; }
  int size() const { return size_; }
  MPI_Comm communicator() const { return communicator_; }

  Group split(int colour) const;
  /// The ranks on this rank's node.
  Group split_by_node() const;

  /// From rank 0.
  void broadcast(void* data, int64_t n_bytes) const;
  std::string broadcast(std::string text) const;
  /// `all` gets `n_bytes` from each rank, in rank order.
  void all_gather(const void* mine, void* all, int64_t n_bytes) const;
  std::vector<std::string> all_gather(const std::string& text) const;
  int64_t max(int64_t number) const;

  void send(int to, const void* data, int64_t n_bytes) const;
  void receive(int from, void* data, int64_t n_bytes) const;

 private:
  explicit Group(MPI_Comm communicator);
  void meet_before(int64_t n_bytes) const;

  MPI_Comm communicator_;
  int rank_ = 0;
  int size_ = 1;
};

/// Collective. The text of the first rank that has any.
std::string first_nonempty(const Group& group, const std::string& text);

}  // namespace dropcast
