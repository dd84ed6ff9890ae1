#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "support/tensors.h"

namespace dropcast {

/// An array on disk, with its rows along axis 0. Any number of threads may read at once.
class Source {
 public:
  virtual ~Source() = default;

  virtual const Shape& shape() const = 0;
  virtual at::ScalarType dtype() const = 0;
  /// A contiguous CPU tensor.
  virtual at::Tensor read(Range rows) const = 0;
  /// A hash of the content.
  virtual std::string digest() const = 0;

  int64_t n_rows() const { return shape().at(0); }
  at::IntArrayRef row_shape() const { return at::IntArrayRef(shape()).slice(1); }
  /// The rows with these int64 indices, in their order.
  at::Tensor gather(const at::Tensor& indices) const;
};

/// Tells the format from the content. `role` ("input", "labels") is for messages.
std::unique_ptr<Source> open_source(const std::filesystem::path& path, std::string_view role);

}  // namespace dropcast
