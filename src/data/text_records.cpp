#include "data/text_records.h"

#include <boost/algorithm/string.hpp>

#include "support/errors.h"

namespace dropcast {

TextRecords::TextRecords(const std::filesystem::path& path, const Sources& held, int64_t n_rows) {
  const at::Tensor bytes = held.contains(path) ? held.at(path)->read({0, 1}) : at::Tensor();
  const std::string text =
      bytes.defined()
          ? std::string(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes())
          : File::read(path, "texts").text();
  boost::split(lines_, text, [](char sign) { return sign == '\n'; });
  std::erase(lines_, "");
  if (std::ssize(lines_) != n_rows)
    refuse("{} has {} texts, but the input has {} rows", path.string(), lines_.size(), n_rows);
  for (size_t i = 0; i < lines_.size(); ++i) {
    if (!lines_[i].starts_with('{') || !nlohmann::json::accept(lines_[i]))
      refuse("line {} of {} is not as python -m dropcast.text writes it", i + 1, path.string());
  }
}

}  // namespace dropcast
