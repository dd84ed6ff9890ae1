#include "data/zip_archive.h"

#include <zip.h>

#include <algorithm>

#include "support/errors.h"

namespace dropcast {

/// An entry that is open at some position. There are several, since threads read out of order.
struct ZipArchive::Cursor {
  std::string name;
  std::shared_ptr<zip_file_t> file;
  int64_t position = 0;
};

std::shared_ptr<ZipArchive> ZipArchive::open(const File& file) {
  const std::string start = file.text_at(0, 4);
  return start == "PK\3\4" || start == "PK\5\6" ? std::make_shared<ZipArchive>(file.path())
                                                : nullptr;
}

ZipArchive::ZipArchive(const std::string& path)
    : path_(path), archive_(zip_open(path.c_str(), ZIP_RDONLY, nullptr)) {
  if (archive_ == nullptr)
    refuse("{} is cut short or damaged: it can't be read as an archive", path);
  for (int64_t i = 0; i < zip_get_num_entries(archive_, 0); ++i) {
    if (const char* name = zip_get_name(archive_, i, 0)) names_.emplace_back(name);
  }
}

ZipArchive::~ZipArchive() {
  cursors_.clear();
  zip_discard(archive_);
}

Bytes ZipArchive::entry(const std::shared_ptr<ZipArchive>& archive, const std::string& name) {
  // Deflate never shrinks data by more than this, so a larger size is a false claim.
  constexpr double kMostRatio = 1032;
  zip_stat_t status;
  const bool is_there = zip_stat(archive->archive_, name.c_str(), 0, &status) == 0;
  const bool is_stored = is_there && status.comp_method == ZIP_CM_STORE;
  if (!is_there || static_cast<double>(status.size) >
                       (is_stored ? 1 : kMostRatio) *
                           static_cast<double>(std::filesystem::file_size(archive->path_))) {
    refuse("{} is damaged: its entry {} is missing or claims an impossible size", archive->path_,
           name);
  }
  return {archive->path_,
          static_cast<int64_t>(status.size),
          std::bind_front(&ZipArchive::read, archive, name, is_stored),
          {},
          true};
}

void ZipArchive::verify(const std::string& name) {
  std::vector<char> piece(1 << 18);
  zip_file_t* file = nullptr;
  for (int64_t n_read = 1; n_read > 0;) {
    const std::scoped_lock lock(mutex_);
    if (file == nullptr) file = zip_fopen(archive_, name.c_str(), 0);
    n_read = file == nullptr ? -1 : zip_fread(file, piece.data(), piece.size());
    if (n_read <= 0 && file != nullptr) zip_fclose(file);
    if (n_read < 0) refuse("{} is damaged: its entry {} fails its checksum", path_, name);
  }
}

void ZipArchive::read(const std::string& name, bool is_stored, int64_t offset, void* data,
                      int64_t n_bytes) {
  constexpr size_t kMostCursors = 32;
  const std::scoped_lock lock(mutex_);
  const auto progress = [&](const Cursor& cursor) {
    return cursor.name == name && (is_stored || cursor.position <= offset) ? cursor.position : -1;
  };
  const auto best = std::ranges::max_element(cursors_, {}, progress);
  Cursor cursor{name, nullptr, 0};
  if (best != cursors_.end() && progress(*best) >= 0) {
    cursor = *best;
    cursors_.erase(best);
  } else if (zip_file_t* file = zip_fopen(archive_, name.c_str(), 0)) {
    cursor.file.reset(file, zip_fclose);
  }
  const auto take = [&](void* target, int64_t n) {
    if (!cursor.file || zip_fread(cursor.file.get(), target, n) != n)
      refuse("{} is damaged: its entry {} can't be read", path_, name);
    cursor.position += n;
  };
  if (is_stored && cursor.file && zip_fseek(cursor.file.get(), offset, SEEK_SET) == 0)
    cursor.position = offset;
  for (std::vector<char> skipped(cursor.position < offset ? 1 << 18 : 0);
       cursor.position < offset;) {
    take(skipped.data(), std::min(std::ssize(skipped), offset - cursor.position));
  }
  take(data, n_bytes);
  if (cursors_.size() == kMostCursors) cursors_.erase(cursors_.begin());
  cursors_.push_back(std::move(cursor));
}

}  // namespace dropcast
