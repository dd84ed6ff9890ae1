#include "data/raw_array.h"

#include <c10/util/strides.h>

#include <algorithm>
#include <bit>

#include "support/errors.h"

namespace dropcast {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kMostArrayAxes = 32;

class RawArray final : public Source {
 public:
  RawArray(FilePtr file, std::string key, Bytes bytes, ArrayLayout layout)
      : file_(std::move(file)),
        key_(std::move(key)),
        bytes_(std::move(bytes)),
        layout_(std::move(layout)),
        item_bytes_(static_cast<int64_t>(c10::elementSize(layout_.dtype))) {
    check_size();
    if (!layout_.strides.empty()) return;
    const int64_t n_axes = std::ssize(shape());
    layout_.strides.resize(n_axes);
    for (int64_t i = 0, stride = 1; i < n_axes; ++i) {
      const int64_t axis = layout_.is_fortran ? i : n_axes - 1 - i;
      layout_.strides[axis] = std::exchange(stride, stride * shape()[axis]);
    }
  }

  const Shape& shape() const override { return layout_.shape; }
  at::ScalarType dtype() const override { return layout_.dtype; }
  std::vector<FilePtr> files() const override { return {file_}; }
  bool is_sequential() const override { return bytes_.is_sequential; }
  std::string digest() const override {
    if (bytes_.verify) bytes_.verify();
    return file_->digest() + key_;
  }

  at::Tensor read(Range rows) const override {
    const Shape shape = with_rows(rows.size(), row_shape());
    const int64_t first = rows.begin * layout_.strides[0];
    const int64_t run = (rows.size() - 1) * layout_.strides[0] + 1;
    const auto extent = static_cast<int64_t>(extent_of(shape));
    const int64_t n_per_row = c10::multiply_integers(row_shape());
    if (extent / run <= n_per_row) {
      return read_runs(at::full({1}, first, at::kLong), extent)
          .as_strided(shape, layout_.strides)
          .contiguous();
    }
    // In Fortran order, each element of a row has a run of all rows to itself.
    at::Tensor starts = at::full({}, first, at::kLong);
    for (size_t axis = 1; axis < shape.size(); ++axis) {
      starts = starts.unsqueeze(-1) + at::arange(shape[axis]) * layout_.strides[axis];
    }
    const auto [sorted, order] = starts.flatten().sort();
    return read_runs(sorted, run)
        .as_strided({rows.size(), n_per_row}, {layout_.strides[0], run})
        .index_select(1, order.argsort())
        .view(shape);
  }

  void read_into(Range rows, const at::Tensor& target) const override {
    if (layout_.is_big_endian || dtype() == at::kBool ||
        at::IntArrayRef(layout_.strides) != at::IntArrayRef(c10::contiguous_strides(shape())))
      return Source::read_into(rows, target);
    bytes_.read_at(layout_.offset + rows.begin * layout_.strides[0] * item_bytes_,
                   target.data_ptr(), target.numel() * item_bytes_);
  }

 private:
  /// The elements from an array's first to its last. As a double it can't overflow.
  double extent_of(const Shape& shape) const {
    double extent = 1;
    for (size_t axis = 0; axis < layout_.strides.size(); ++axis) {
      extent += static_cast<double>(shape[axis] - 1) * static_cast<double>(layout_.strides[axis]);
    }
    return extent;
  }

  void check_size() const {
    double n_items = 1;
    for (const int64_t size : shape()) n_items *= static_cast<double>(std::max<int64_t>(size, 1));
    const auto is_negative = [](int64_t number) { return number < 0; };
    const bool is_empty = std::ranges::count(shape(), 0) > 0;
    const double n_bytes =
        (layout_.strides.empty() ? n_items : extent_of(shape())) * static_cast<double>(item_bytes_);
    if (shape().size() > kMostArrayAxes || n_items > 1e17 || layout_.offset < 0 ||
        std::ranges::any_of(shape(), is_negative) ||
        std::ranges::any_of(layout_.strides, is_negative) ||
        (!is_empty && n_bytes > static_cast<double>(bytes_.size - layout_.offset))) {
      refuse("{} is cut short or damaged: its {} bytes are too few for the shape [{}]", bytes_.name,
             bytes_.size, fmt::join(shape(), ", "));
    }
  }

  at::Tensor read_runs(const at::Tensor& starts, int64_t length) const {
    at::Tensor bytes = at::empty({starts.numel() * length, item_bytes_}, at::kByte);
    for (int64_t i = 0; i < starts.numel(); ++i) {
      bytes_.read_at(layout_.offset + starts.const_data_ptr<int64_t>()[i] * item_bytes_,
                     bytes.data_ptr<uint8_t>() + i * length * item_bytes_, length * item_bytes_);
    }
    if (layout_.is_big_endian) bytes = bytes.flip(1);
    return dtype() == at::kBool ? bytes != 0 : bytes.view(dtype());
  }

  FilePtr file_;
  std::string key_;
  Bytes bytes_;
  ArrayLayout layout_;
  int64_t item_bytes_;
};

}  // namespace

Bytes Bytes::of(const FilePtr& file) {
  return {file->path().string(), file->size(), std::bind_front(&File::read_at, file), {}};
}

std::string Bytes::text_at(int64_t offset, int64_t n_bytes) const {
  std::string text(std::clamp<int64_t>(size - offset, 0, n_bytes), '\0');
  if (!text.empty()) read_at(offset, text.data(), std::ssize(text));
  return text;
}

std::unique_ptr<Source> open_raw_array(FilePtr file, std::string key, Bytes bytes,
                                       ArrayLayout layout) {
  return std::make_unique<RawArray>(std::move(file), std::move(key), std::move(bytes),
                                    std::move(layout));
}

}  // namespace dropcast
