#pragma once

#include <functional>

#include "data/formats.h"

namespace dropcast {

/// A file, or one entry of an archive. Any number of threads may read at once.
struct Bytes {
  std::string name;
  int64_t size = 0;
  std::function<void(int64_t offset, void* data, int64_t n_bytes)> read_at;
  /// Refuses bytes that differ from their checksum. Empty if they have none.
  std::function<void()> verify;
  bool is_sequential = false;  ///< As `Source` says.

  static Bytes of(const FilePtr& file);
  /// Up to `n_bytes` from `offset`; fewer where the bytes end.
  std::string text_at(int64_t offset, int64_t n_bytes) const;
};

/// Where an array's numbers lie in some bytes.
struct ArrayLayout {
  int64_t offset = 0;
  Shape shape;
  at::ScalarType dtype = at::kFloat;
  Shape strides;  ///< In elements. Empty for C order, or for Fortran order if that is set.
  bool is_fortran = false;
  bool is_big_endian = false;
};

/// Refuses a layout that reaches past the bytes. `file` and `key` make up the digest.
std::unique_ptr<Source> open_raw_array(FilePtr file, std::string key, Bytes bytes,
                                       ArrayLayout layout);

}  // namespace dropcast
