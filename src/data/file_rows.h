#pragma once

#include <atomic>

#include "data/source.h"

namespace dropcast {

/// Rows that each have files of their own. Those that a run has not reached may be mended.
class FileRows : public Source {
 public:
  bool is_images() const override { return true; }
  std::vector<std::string> row_names(Range rows) const override {
    return {names_.begin() + rows.begin, names_.begin() + rows.end};
  }
  std::string digest() const override;
  std::string names_digest() const override;
  uint64_t rows_digest(const at::Tensor& indices) const override;

 protected:
  explicit FileRows(std::vector<std::string> names)
      : names_(std::move(names)), hashes_(names_.size()) {}

  virtual std::string content_digest(int64_t row) const = 0;
  virtual std::filesystem::path path_of(int64_t row) const = 0;
  /// Refuses content that differs from what the row had before.
  void note_content(int64_t row, const std::string& digest) const;

 private:
  std::vector<std::string> names_;
  mutable std::vector<std::atomic<uint64_t>> hashes_;  ///< Of each row, or 0 until it is read.
};

}  // namespace dropcast
