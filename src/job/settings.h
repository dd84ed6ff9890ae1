#pragma once

#include "dropcast/settings.h"
#include "tasks/task.h"

namespace dropcast {

/// Refuses values that are out of range or don't go together, and settles what one implies for
/// another.
void check_settings(Settings& settings);
void check_site_settings(const SiteSettings& settings);
void check_device_settings(const Settings& settings);

/// The settings that decide what is stored, which a resumed run must keep.
Json result_settings(const Settings& settings);
/// Those, and the others on which all ranks must agree.
Json shared_settings(const Settings& settings);
/// All of them, for the summary.
Json all_settings(const Settings& settings);

}  // namespace dropcast
