#include "data/remote_source.h"

#include "support/errors.h"

namespace dropcast {
namespace {

class RemoteSource final : public Source {
 public:
  RemoteSource(Connection& connection, std::string name, const nlohmann::json& description)
      : connection_(connection),
        name_(std::move(name)),
        description_(description),
        shape_(description.at("shape").get<Shape>()),
        dtype_(dtype_named(description.at("dtype"))) {
    if (std::ranges::count(shape_, 0) > 0 || shape_.empty())
      refuse("{} has no rows: its shape is {}", name_, shape_text(shape_));
    if (shape_[0] < 0) shape_[0] = kOpenEnded;
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return dtype_; }
  bool is_flat() const override { return description_.value("is_table", false); }
  bool is_sequential() const override { return true; }
  bool is_stream() const override { return description_.value("is_stream", false); }
  bool can_go_back() const override { return description_.value("can_go_back", true); }

  at::Tensor read(Range rows) const override {
    return gather(at::arange(rows.begin, rows.end, at::kLong));
  }

  at::Tensor gather(const at::Tensor& indices) const override {
    at::Tensor rows = ask("rows", indices).tensors.at(0);
    if (description_.value("is_hashed", false)) note_hashes(indices, rows);
    return rows;
  }

  std::optional<VoxelSpace> space(int64_t row) const override {
    if (!description_.value("has_affine", false)) return {};
    const Message answer = ask("space", at::tensor({row}));
    return VoxelSpace{answer.tensors.at(0), answer.fields.at("shape").get<Shape>()};
  }

  void expect(const at::Tensor& indices) const override {
    if (is_stream()) ask("order", indices);
  }

  std::vector<std::string> row_names(Range rows) const override {
    if (!description_.value("has_names", false)) return {};
    return ask("names", at::arange(rows.begin, rows.end, at::kLong)).fields.at("names");
  }

  // An array has the digest of the .npy file that would hold it.
  std::string digest() const override {
    if (is_stream()) return fmt::format("{} {}", shape_text(shape_), dtype_text(dtype_));
    constexpr int64_t kValuesInPiece = 1 << 20;
    Hasher hasher;
    const auto header = description_.at("npy_header").get<std::vector<uint8_t>>();
    hasher.add(header.data(), header.size());
    const int64_t length = ceil_div(kValuesInPiece, c10::multiply_integers(row_shape()));
    for (int64_t piece = 0; piece * length < n_rows(); ++piece) {
      const at::Tensor rows = read(Range{0, n_rows()}.piece(piece, length));
      hasher.add(rows.const_data_ptr(), rows.nbytes());
    }
    return hasher.digest();
  }

  uint64_t rows_digest(const at::Tensor& indices) const override {
    const std::scoped_lock lock(mutex_);
    const auto index = indices.accessor<int64_t, 1>();
    uint64_t sum = 0;
    for (int64_t i = 0; i < index.size(0) && !hashes_.empty(); ++i) sum += hashes_[index[i]];
    return sum;
  }

 private:
  Message ask(const char* what, const at::Tensor& indices) const {
    return connection_.ask({{{"ask", what}, {"source", name_}}, {indices}});
  }

  void note_hashes(const at::Tensor& indices, const at::Tensor& rows) const {
    const std::scoped_lock lock(mutex_);
    hashes_.resize(n_rows());
    const auto index = indices.accessor<int64_t, 1>();
    const size_t n_bytes = rows.nbytes() / rows.size(0);
    for (int64_t i = 0; i < rows.size(0); ++i) {
      hashes_[index[i]] =
          hash_of(static_cast<const char*>(rows.const_data_ptr()) + i * n_bytes, n_bytes, index[i]);
    }
  }

  Connection& connection_;
  std::string name_;
  nlohmann::json description_;
  Shape shape_;
  at::ScalarType dtype_;
  mutable std::mutex mutex_;
  mutable std::vector<uint64_t> hashes_;  ///< Of each row of a stream, as it was last read.
};

}  // namespace

std::unique_ptr<Source> open_remote(Connection& connection, const std::string& name,
                                    const nlohmann::json& description) {
  return std::make_unique<RemoteSource>(connection, name, description);
}

}  // namespace dropcast
