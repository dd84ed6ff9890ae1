#include "data/npy.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>
#include <bit>
#include <map>
#include <regex>

#include "support/errors.h"

namespace dropcast {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMostHeaderBytes = 4096;

const std::map<std::string, at::ScalarType>& dtypes() {
  static const std::map<std::string, at::ScalarType> table = {
      {"b1", at::kBool},   {"i1", at::kChar}, {"u1", at::kByte},   {"i2", at::kShort},
      {"u2", at::kUInt16}, {"i4", at::kInt},  {"u4", at::kUInt32}, {"i8", at::kLong},
      {"u8", at::kUInt64}, {"f2", at::kHalf}, {"f4", at::kFloat},  {"f8", at::kDouble}};
  return table;
}

class NpyFile final : public Source {
 public:
  explicit NpyFile(File file) : file_(std::move(file)) {
    const std::string header = read_header();
    const std::string type = field(header, R"('descr':\s*('[^']*'|\[))");
    const auto found = type.size() == 5 ? dtypes().find(type.substr(2, 2)) : dtypes().end();
    if (found == dtypes().end()) {
      refuse("{} holds {}, not plain numbers. Convert it with astype before saving", name(),
             type == "[" ? "records" : "the dtype " + type);
    }
    dtype_ = found->second;
    is_big_endian_ = type[1] == '>';
    is_fortran_ = field(header, R"('fortran_order':\s*(True|False))") == "True";
    read_shape(field(header, R"('shape':\s*\(([\d\s,L]*)\))"));
  }

  const Shape& shape() const override { return shape_; }
  at::ScalarType dtype() const override { return dtype_; }
  std::string digest() const override { return file_.digest(); }

  at::Tensor read(Range rows) const override {
    const auto item_bytes = static_cast<int64_t>(c10::elementSize(dtype_));
    const int64_t n_per_row = c10::multiply_integers(row_shape());
    at::Tensor bytes = at::empty({rows.size() * n_per_row, item_bytes}, at::kByte);
    // In Fortran order, each element of a row has a run of all rows to itself.
    const int64_t n_runs = is_fortran_ ? n_per_row : 1;
    const int64_t row_bytes = n_per_row / n_runs * item_bytes;
    for (int64_t run = 0; run < n_runs; ++run) {
      file_.read_at(data_offset_ + (run * n_rows() + rows.begin) * row_bytes,
                    bytes.data_ptr<uint8_t>() + run * rows.size() * row_bytes,
                    rows.size() * row_bytes);
    }
    if (is_big_endian_) bytes = bytes.flip(1);
    const at::Tensor items = dtype_ == at::kBool ? bytes != 0 : bytes.view(dtype_);
    Shape shape = with_rows(rows.size(), row_shape());
    if (!is_fortran_) return items.view(shape);
    std::ranges::reverse(shape);
    Shape axes;
    for (int64_t axis = std::ssize(shape); axis-- > 0;) axes.push_back(axis);
    return items.view(shape).permute(axes).contiguous();
  }

 private:
  std::string name() const { return file_.path().string(); }

  std::string read_header() {
    uint8_t version = 0;
    file_.read_at(std::ssize(kMagic), &version, 1);
    const int64_t length_bytes = version == 1 ? 2 : 4;
    int64_t length = 0;
    file_.read_at(8, &length, length_bytes);
    data_offset_ = 8 + length_bytes + length;
    return file_.text_at(8 + length_bytes, std::min(length, kMostHeaderBytes));
  }

  std::string field(const std::string& header, const char* pattern) const {
    std::smatch match;
    if (!std::regex_search(header, match, std::regex(pattern))) {
      refuse("{} is cut short or damaged: its header can't be read", name());
    }
    return match.str(1);
  }

  void read_shape(const std::string& text) {
    const std::regex digits(R"(\d+)");
    uint64_t n_bytes = c10::elementSize(dtype_);
    bool overflows = false;
    for (std::sregex_iterator size(text.begin(), text.end(), digits), end; size != end; ++size) {
      shape_.push_back(std::strtoll(size->str().c_str(), nullptr, 10));
      overflows |= c10::mul_overflows(n_bytes, static_cast<uint64_t>(shape_.back()), &n_bytes);
    }
    const int64_t n_held = std::max<int64_t>(file_.size() - data_offset_, 0);
    if (overflows || std::cmp_less(n_held, n_bytes)) {
      refuse("{} is cut short: it holds {} bytes of data, too few for its shape {}", name(), n_held,
             shape_text(shape_));
    }
  }

  File file_;
  Shape shape_;
  at::ScalarType dtype_ = at::kFloat;
  int64_t data_offset_ = 0;
  bool is_big_endian_ = false;
  bool is_fortran_ = false;
};

}  // namespace

bool is_npy(const File& file) { return file.text_at(0, std::ssize(kMagic)) == kMagic; }

std::unique_ptr<Source> open_npy(File file) { return std::make_unique<NpyFile>(std::move(file)); }

std::string npy_header(at::IntArrayRef shape, at::ScalarType dtype) {
  const auto entry =
      std::ranges::find(dtypes(), dtype, [](const auto& pair) { return pair.second; });
  if (entry == dtypes().end()) fail("a .npy file can't hold {}", dtype_text(dtype));
  std::string text = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},), }}",
                                 entry->first, fmt::join(shape, ", "));
  const int64_t length = round_up(std::ssize(text) + 11, 64) - 10;
  text.resize(length - 1, ' ');
  return std::string(kMagic) + '\x01' + '\0' + static_cast<char>(length & 0xFF) +
         static_cast<char>(length >> 8) + text + '\n';
}

}  // namespace dropcast
