#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace dropcast {

/// An open file, read and written at explicit offsets, so that threads can share it.
/// Every failure throws, naming the file.
class File {
 public:
  /// Opens a user's file. `role` ("model", "input") goes into the refusal if it can't be read.
  static File read(const std::filesystem::path& path, std::string_view role);
  /// Opens for reading and writing, creating the file if needed and keeping what it holds.
  static File update(const std::filesystem::path& path);

  File(File&& other) noexcept;
  File(const File&) = delete;
  File& operator=(File&&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  int64_t size() const;
  void read_at(int64_t offset, void* data, int64_t n_bytes) const;
  /// Up to `n_bytes` from `offset`; fewer where the file ends.
  std::string text_at(int64_t offset, int64_t n_bytes) const;
  /// Where a UTF-8 file's text starts, past any byte-order mark.
  int64_t text_offset() const;
  /// All of a UTF-8 file, without its byte-order mark.
  std::string text() const;
  void write_at(int64_t offset, const void* data, int64_t n_bytes) const;
  void resize(int64_t n_bytes) const;
  void sync() const;
  /// Has the system begin to write these bytes to the disk. Only `sync` reports errors.
  void start_syncing(int64_t offset, int64_t n_bytes) const;
  /// Refuses if the file has been written to since `read` opened it.
  void check_unchanged() const;
  /// A 128-bit hash of the content, in hexadecimal.
  std::string digest() const;

 private:
  File(std::filesystem::path path, int descriptor);
  /// The size and the time of the last write.
  std::array<int64_t, 3> stamp() const;
  [[noreturn]] void fail_to(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
  std::array<int64_t, 3> first_stamp_{};
};

/// Turns all of the process's syncing off or on. Files that need not outlive a crash need none.
void set_syncing(bool is_on);

/// A `File::digest` of bytes that come in pieces.
class Hasher {
 public:
  Hasher();
  void add(const void* data, size_t n_bytes);
  std::string digest() const;

 private:
  std::shared_ptr<void> state_;
};

/// A hash of 64 bits, which differs with the seed.
uint64_t hash_of(const void* data, size_t n_bytes, uint64_t seed);

/// As `File::digest`.
std::string digest_of(std::string_view bytes);

/// Makes the names in `folder` durable.
void sync_folder(const std::filesystem::path& folder);

/// After a crash at any instant, `path` holds either its old content or all of `text`.
void write_atomically(const std::filesystem::path& path, std::string_view text);

}  // namespace dropcast
