#include "data/file_rows.h"

#include <span>

#include "support/errors.h"

namespace dropcast {

std::string FileRows::digest() const {
  std::string digest;
  for (int64_t row = 0; row < n_rows(); ++row) {
    const std::string content = content_digest(row);
    note_content(row, content);
    digest = digest_of(digest.append(names_[row]).append(content));
  }
  return digest;
}

std::string FileRows::names_digest() const {
  return digest_of(fmt::to_string(fmt::join(names_, "\n")));
}

uint64_t FileRows::rows_digest(const at::Tensor& indices) const {
  uint64_t sum = 0;
  for (const int64_t row : std::span(indices.const_data_ptr<int64_t>(), indices.numel()))
    sum += hashes_[row] * static_cast<uint64_t>(2 * row + 1);
  return sum;
}

void FileRows::note_content(int64_t row, const std::string& digest) const {
  const uint64_t hash = std::stoull(digest.substr(0, 16), nullptr, 16) | 1U;
  if (uint64_t before = 0; !hashes_[row].compare_exchange_strong(before, hash) && before != hash)
    refuse("{} has changed while it was being read", path_of(row).string());
}

}  // namespace dropcast
