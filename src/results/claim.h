#pragma once

#include <filesystem>
#include <string>
#include <thread>

namespace dropcast {

/// One process's claim on a folder. It holds across nodes, and needs no file locks.
///
/// A claim is a file that its process rewrites every second. A newcomer adds its own and then looks
/// at the others, so of two that come together at least one sees the other.
class Claim {
 public:
  static constexpr std::string_view kPrefix = "lock";

  /// Refuses if another claim is alive, and removes those that are not. One from another machine is
  /// dead once it has been silent for `patience_s`.
  Claim(const std::filesystem::path& folder, double patience_s);
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  /// False once another process has taken this one for dead.
  bool holds() const;

 private:
  void beat(const std::stop_token& stop) const;
  void release() noexcept;

  std::filesystem::path path_;
  std::jthread heart_;
};

}  // namespace dropcast
