#include "data/npy.h"
#include "data/zip_archive.h"

namespace dropcast {

std::unique_ptr<Source> open_npz(const FilePtr& file, const Location& location,
                                 const ReadRequest& request) {
  const auto archive = ZipArchive::open(*file);
  if (!archive) return nullptr;
  std::vector<std::string> keys;
  for (const std::string& name : archive->names()) {
    if (name.ends_with(".npy")) keys.push_back(name.substr(0, name.size() - 4));
  }
  if (keys.empty()) return nullptr;
  const std::string key = choose_key(keys, location, request);
  Bytes bytes = ZipArchive::entry(archive, key + ".npy");
  bytes.verify = std::bind_front(&ZipArchive::verify, archive, key + ".npy");
  return open_raw_array(file, key, bytes, read_npy_header(bytes));
}

}  // namespace dropcast
