#pragma once

#include <mutex>

#include "data/raw_array.h"

struct zip;

namespace dropcast {

/// A zip file whose entries are read in parts, compressed or not.
class ZipArchive {
 public:
  /// Null if the file is no zip file.
  static std::shared_ptr<ZipArchive> open(const File& file);
  explicit ZipArchive(const std::string& path);
  ZipArchive(const ZipArchive&) = delete;
  ZipArchive& operator=(const ZipArchive&) = delete;
  ~ZipArchive();

  const std::vector<std::string>& names() const { return names_; }
  /// Going back in a compressed entry means inflating it again from its start.
  static Bytes entry(const std::shared_ptr<ZipArchive>& archive, const std::string& name);
  /// Reads an entry to its end, and refuses it if its checksum is wrong.
  void verify(const std::string& name);

 private:
  struct Cursor;
  void read(const std::string& name, bool is_stored, int64_t offset, void* data, int64_t n_bytes);

  std::string path_;
  zip* archive_ = nullptr;
  std::vector<std::string> names_;
  std::mutex mutex_;
  std::vector<Cursor> cursors_;
};

}  // namespace dropcast
