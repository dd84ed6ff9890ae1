#include "data/npy.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <regex>

#include "support/errors.h"

namespace dropcast {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kMostHeaderBytes = 4096;

const std::map<std::string, at::ScalarType>& dtypes() {
  static const std::map<std::string, at::ScalarType> table = {
      {"b1", at::kBool},   {"i1", at::kChar}, {"u1", at::kByte},   {"i2", at::kShort},
      {"u2", at::kUInt16}, {"i4", at::kInt},  {"u4", at::kUInt32}, {"i8", at::kLong},
      {"u8", at::kUInt64}, {"f2", at::kHalf}, {"f4", at::kFloat},  {"f8", at::kDouble}};
  return table;
}

std::string header_field(const Bytes& bytes, const std::string& header, const std::regex& pattern) {
  std::smatch match;
  if (!std::regex_search(header, match, pattern)) {
    refuse("{} is cut short or damaged: its header can't be read", bytes.name);
  }
  return match.str(1);
}

}  // namespace

bool is_npy(const Bytes& bytes) { return bytes.text_at(0, std::ssize(kMagic)) == kMagic; }

ArrayLayout read_npy_header(const Bytes& bytes) {
  static const std::regex descr(R"('descr': ?('[^']{0,16}'|\[))");
  static const std::regex order(R"('fortran_order': ?(True|False))");
  static const std::regex sizes(R"('shape': ?\(([\d ,L]{0,400})\))");
  static const std::regex digits(R"(\d+)");
  std::string start = bytes.text_at(0, 12);
  start.resize(12);
  const int64_t length_bytes = start[6] == 1 ? 2 : 4;
  int64_t length = 0;
  std::memcpy(&length, &start[8], length_bytes);
  const std::string header = bytes.text_at(8 + length_bytes, std::min(length, kMostHeaderBytes));
  const std::string type = header_field(bytes, header, descr);
  const auto found = type.size() == 5 ? dtypes().find(type.substr(2, 2)) : dtypes().end();
  if (found == dtypes().end()) {
    refuse("{} holds {}, not plain numbers. Convert it with astype before saving", bytes.name,
           type == "[" ? "records" : "the dtype " + type);
  }
  ArrayLayout layout{8 + length_bytes + length,
                     {},
                     found->second,
                     {},
                     header_field(bytes, header, order) == "True",
                     type[1] == '>'};
  const std::string shape = header_field(bytes, header, sizes);
  for (std::sregex_iterator size(shape.begin(), shape.end(), digits), end; size != end; ++size) {
    layout.shape.push_back(std::strtoll(size->str().c_str(), nullptr, 10));
  }
  return layout;
}

std::unique_ptr<Source> open_npy(const FilePtr& file, const Location& location,
                                 const ReadRequest& /*request*/) {
  const Bytes bytes = Bytes::of(file);
  if (!is_npy(bytes)) return nullptr;
  if (!location.key.empty())
    refuse("{} holds one array, so it takes no :{}", bytes.name, location.key);
  return open_raw_array(file, "", bytes, read_npy_header(bytes));
}

std::string npy_header(at::IntArrayRef shape, at::ScalarType dtype, int64_t least_bytes) {
  const auto entry =
      std::ranges::find(dtypes(), dtype, [](const auto& pair) { return pair.second; });
  if (entry == dtypes().end()) fail("a .npy file can't hold {}", dtype_text(dtype));
  std::string text = fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({},), }}",
                                 entry->first, fmt::join(shape, ", "));
  const int64_t length = std::max(round_up(std::ssize(text) + 11, 64), least_bytes) - 10;
  text.resize(length - 1, ' ');
  return std::string(kMagic) + '\x01' + '\0' + static_cast<char>(length & 0xFF) +
         static_cast<char>(length >> 8) + text + '\n';
}

}  // namespace dropcast
