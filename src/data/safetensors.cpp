#include <map>
#include <nlohmann/json.hpp>

#include "data/raw_array.h"
#include "support/errors.h"

namespace dropcast {

std::unique_ptr<Source> open_safetensors(const FilePtr& file, const Location& location,
                                         const ReadRequest& request) {
  static const std::map<std::string, at::ScalarType> dtypes = {
      {"BOOL", at::kBool}, {"U8", at::kByte},    {"I8", at::kChar},       {"U16", at::kUInt16},
      {"I16", at::kShort}, {"U32", at::kUInt32}, {"I32", at::kInt},       {"U64", at::kUInt64},
      {"I64", at::kLong},  {"F16", at::kHalf},   {"BF16", at::kBFloat16}, {"F32", at::kFloat},
      {"F64", at::kDouble}};
  constexpr int64_t kMostHeader = 100'000'000;  // The format's own limit.
  if (file->text_at(7, 2) != std::string_view("\0{", 2)) return nullptr;
  int64_t length = 0;
  file->read_at(0, &length, sizeof length);
  try {
    const auto header = nlohmann::json::parse(file->text_at(8, length > kMostHeader ? 0 : length));
    std::vector<std::string> keys;
    for (const auto& entry : header.items()) {
      if (entry.key() != "__metadata__") keys.push_back(entry.key());
    }
    const std::string key = choose_key(keys, location, request);
    const nlohmann::json& entry = header.at(key);
    const std::string dtype = entry.at("dtype");
    if (!dtypes.contains(dtype))
      refuse("{} holds the dtype {}, which is not supported", location.path.string(), dtype);
    const auto position = [&](size_t i) {
      return 8 + length +
             static_cast<int64_t>(
                 std::clamp(entry.at("data_offsets").at(i).get<double>(), 0.0, 1e18));
    };
    Bytes bytes = Bytes::of(file);
    bytes.size = std::min(bytes.size, position(1));
    const auto to_size = [](double size) {
      return static_cast<int64_t>(std::clamp(size, -1.0, 1e18));
    };
    return open_raw_array(
        file, key, bytes,
        {position(0), collect(entry.at("shape").get<std::vector<double>>(), to_size),
         dtypes.at(dtype)});
  } catch (const nlohmann::json::exception&) {
    refuse("{} is cut short or damaged: its header can't be read", location.path.string());
  }
}

}  // namespace dropcast
