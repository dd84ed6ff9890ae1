#pragma once

#include "tasks/task.h"

namespace dropcast {

/// Writes report.html into the store's folder. It needs nothing but the summary and the thumbnails.
void write_report(const Json& summary, const ArrayStore& store);

/// Writes it again for a finished run, and says so.
std::string rebuild_report(const std::filesystem::path& folder);

}  // namespace dropcast
