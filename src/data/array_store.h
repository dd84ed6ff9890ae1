#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <mutex>
#include <string>

#include "data/source.h"
#include "support/file.h"

namespace dropcast {

/// A folder of .npy files that are written and read in parts, from any thread.
class ArrayStore {
 public:
  explicit ArrayStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  /// One without a folder, which has only what it is given to `hold`.
  ArrayStore() = default;

  void hold(const std::string& name, const at::Tensor& rows) { hold(name, wrap_tensor(rows)); }
  void hold(const std::string& name, std::unique_ptr<Source> rows) {
    sources_[name] = std::move(rows);
  }
  const std::filesystem::path& folder() const { return folder_; }

  /// Makes the file, or keeps what it holds if it is there. With `kOpenEnded` rows it grows as it
  /// is written, and can't be read before `close_ends`.
  void create(const std::string& name, const Shape& shape, at::ScalarType dtype);
  /// Writes `values`, converted to the array's dtype, from that element of the flattened array on.
  void write_at(const std::string& name, int64_t element, const at::Tensor& values);
  void write(const std::string& name, int64_t first_row, const at::Tensor& rows);
  /// Gives each open-ended array its number of rows.
  void close_ends(int64_t n_rows);
  /// That many elements of the flattened array.
  at::Tensor read_at(const std::string& name, int64_t element, int64_t n_elements) const;
  void remove(const std::string& name);
  /// Removes all that it has written.
  void clear();
  /// Makes all that was written durable.
  void sync();

  bool has(const std::string& name) const;
  const Source& operator[](const std::string& name) const;

 private:
  struct Output {
    File file;
    int64_t data_offset;
    at::ScalarType dtype;
    Shape shape;
  };

  std::filesystem::path path_of(const std::string& name) const { return folder_ / (name + ".npy"); }

  std::filesystem::path folder_;
  mutable std::mutex mutex_;
  std::map<std::string, Output> outputs_;
  mutable std::map<std::string, std::unique_ptr<Source>> sources_;
};

/// Some rows of a stored [samples, rows, ...], as [samples, rows, values].
at::Tensor read_samples(const ArrayStore& store, const std::string& name, Range rows);

/// Visits all rows of `source` in ranges of bounded memory.
void for_each_chunk(const Source& source, const std::function<void(Range)>& visit);

}  // namespace dropcast
