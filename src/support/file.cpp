#include "support/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#define XXH_INLINE_ALL
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <vector>

#include "support/errors.h"

namespace dropcast {
namespace {

std::string hexadecimal(XXH128_hash_t hash) {
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

std::atomic<bool> is_syncing = true;

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

File::File(std::filesystem::path path, int descriptor)
    : path_(std::move(path)), descriptor_(descriptor) {}

File::File(File&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      first_stamp_(other.first_stamp_) {}

File::~File() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

File File::read(const std::filesystem::path& path, std::string_view role) {
  // O_NONBLOCK: opening a named pipe would otherwise wait for a writer.
  const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) refuse("can't open the {} file {}: {}", role, path.string(), last_error());
  File file(path, descriptor);
  if (!std::filesystem::is_regular_file(path)) {
    refuse("the {} {} is {}, not a file", role, path.string(),
           std::filesystem::is_directory(path) ? "a folder" : "a pipe or a device");
  }
  file.first_stamp_ = file.stamp();
  return file;
}

File File::update(const std::filesystem::path& path) {
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  if (descriptor < 0) fail("can't create {}: {}", path.string(), last_error());
  return {path, descriptor};
}

void File::fail_to(std::string_view action) const {
  fail("can't {} {}: {}", action, path_.string(), last_error());
}

std::array<int64_t, 3> File::stamp() const {
  struct stat status{};
  if (::fstat(descriptor_, &status) != 0) fail_to("examine");
  return {status.st_size, status.st_mtim.tv_sec, status.st_mtim.tv_nsec};
}

int64_t File::size() const { return stamp()[0]; }

void File::check_unchanged() const {
  if (stamp() != first_stamp_) refuse("{} has changed while it was being read", path_.string());
}

void File::read_at(int64_t offset, void* data, int64_t n_bytes) const {
  for (int64_t done = 0; done < n_bytes;) {
    const auto n =
        ::pread(descriptor_, static_cast<char*>(data) + done, n_bytes - done, offset + done);
    if (n == 0) refuse("{} is cut short: it ends at byte {}", path_.string(), size());
    if (n < 0 && errno != EINTR) fail_to("read");
    done += std::max<int64_t>(n, 0);
  }
}

std::string File::text_at(int64_t offset, int64_t n_bytes) const {
  std::string text(std::clamp<int64_t>(size() - offset, 0, n_bytes), '\0');
  read_at(offset, text.data(), std::ssize(text));
  return text;
}

int64_t File::text_offset() const { return text_at(0, 3) == "\xEF\xBB\xBF" ? 3 : 0; }

std::string File::text() const { return text_at(text_offset(), size()); }

void File::write_at(int64_t offset, const void* data, int64_t n_bytes) const {
  for (int64_t done = 0; done < n_bytes;) {
    const auto n =
        ::pwrite(descriptor_, static_cast<const char*>(data) + done, n_bytes - done, offset + done);
    if (n < 0 && errno != EINTR) fail_to("write");
    done += std::max<int64_t>(n, 0);
  }
}

void File::start_syncing(int64_t offset, int64_t n_bytes) const {
  if (is_syncing) ::sync_file_range(descriptor_, offset, n_bytes, SYNC_FILE_RANGE_WRITE);
}

void File::resize(int64_t n_bytes) const {
  if (::ftruncate(descriptor_, n_bytes) != 0) fail_to("write");
}

void File::sync() const {
  if (is_syncing && ::fsync(descriptor_) != 0) fail_to("write");
}

std::string File::digest() const {
  constexpr int64_t kPieceBytes = 1 << 18;
  std::vector<char> piece(kPieceBytes);
  Hasher hasher;
  for (int64_t offset = 0, end = size(); offset < end; offset += kPieceBytes) {
    const int64_t n_bytes = std::min(kPieceBytes, end - offset);
    read_at(offset, piece.data(), n_bytes);
    hasher.add(piece.data(), n_bytes);
  }
  return hasher.digest();
}

void set_syncing(bool is_on) { is_syncing = is_on; }

Hasher::Hasher() : state_(std::make_shared<XXH3_state_t>()) {
  XXH3_128bits_reset(static_cast<XXH3_state_t*>(state_.get()));
}

void Hasher::add(const void* data, size_t n_bytes) {
  XXH3_128bits_update(static_cast<XXH3_state_t*>(state_.get()), data, n_bytes);
}

std::string Hasher::digest() const {
  return hexadecimal(XXH3_128bits_digest(static_cast<const XXH3_state_t*>(state_.get())));
}

uint64_t hash_of(const void* data, size_t n_bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(data, n_bytes, seed);
}

std::string digest_of(std::string_view bytes) {
  return hexadecimal(XXH3_128bits(bytes.data(), bytes.size()));
}

void sync_folder(const std::filesystem::path& folder) {
  if (!is_syncing) return;
  // Some network file systems can't sync a folder; there a rename is durable by itself.
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;
  ::fsync(descriptor);
  ::close(descriptor);
}

void write_atomically(const std::filesystem::path& path, std::string_view text) {
  const File draft = File::update(path.string() + ".new");
  draft.resize(0);
  draft.write_at(0, text.data(), std::ssize(text));
  draft.sync();
  std::filesystem::rename(draft.path(), path);
  sync_folder(std::filesystem::absolute(path).parent_path());
}

}  // namespace dropcast
