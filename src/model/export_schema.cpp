#include "model/export_schema.h"

#include <map>

#include "support/errors.h"

namespace dropcast {
namespace {

nlohmann::json::const_iterator only_entry(const nlohmann::json& object) {
  if (!object.is_object() || object.size() != 1) fail("an entry of the graph has no single tag");
  return object.begin();
}

}  // namespace

at::ScalarType export_dtype(const nlohmann::json& code) {
  static const std::map<int, at::ScalarType> dtypes = {
      {1, at::kByte},          {2, at::kChar},           {3, at::kShort},
      {4, at::kInt},           {5, at::kLong},           {6, at::kHalf},
      {7, at::kFloat},         {8, at::kDouble},         {9, at::kComplexHalf},
      {10, at::kComplexFloat}, {11, at::kComplexDouble}, {12, at::kBool},
      {13, at::kBFloat16},     {28, at::kUInt16},        {29, at::kFloat8_e4m3fn},
      {30, at::kFloat8_e5m2},  {34, at::kUInt32},        {35, at::kUInt64}};
  const auto found = dtypes.find(code.get<int>());
  if (found == dtypes.end())
    refuse("the model uses a dtype that is not supported ({})", code.dump());
  return found->second;
}

at::MemoryFormat export_memory_format(const nlohmann::json& code) {
  static const std::map<int, at::MemoryFormat> formats = {{1, at::MemoryFormat::Contiguous},
                                                          {2, at::MemoryFormat::ChannelsLast},
                                                          {3, at::MemoryFormat::ChannelsLast3d},
                                                          {4, at::MemoryFormat::Preserve}};
  return formats.at(code.get<int>());
}

Tagged::Tagged(const nlohmann::json& object)
    : tag(only_entry(object).key()), content(only_entry(object).value()) {}

}  // namespace dropcast
