#pragma once

#include "dropcast/settings.h"

namespace dropcast {

/// Refuses a value that is out of its range, or none of its choices.
void check_values(Settings settings);

/// For a run: that too, and values that don't go together. Settles what one implies for another.
void check_settings(Settings& settings);

/// Refuses what does not go with cases.
void check_case_settings(const Settings& settings);

}  // namespace dropcast
